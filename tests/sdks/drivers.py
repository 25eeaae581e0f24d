"""Each official server SDK behind one interface: a program that answers a JSON line with a JSON line.

Its arguments are the address (host:port and any path prefix), the app's id, key and secret, and the master
key. A request is {"call": NAME, ...}; the answer is {"result": ...} or {"error": TEXT}.
"""

import asyncio
import json
import os
import subprocess
import sys
from pathlib import Path

from tests.sdks.backend import MASTER_KEY
from tests.support.server import APP
from tests.support.services import ROOT, require

HERE = Path(__file__).parent
# `make test` does not install the PHP SDK. Where this variable names its autoloader, it runs too.
PHP_AUTOLOAD = os.environ.get("PUSHER_PHP_AUTOLOAD")


class SdkError(Exception):
    pass


def command(language):
    if language == "python":
        return [sys.executable, HERE / "python/driver.py"]
    if language == "node":
        return [require("node"), HERE / "node/driver.cjs"]
    if language == "php":
        return [require("php"), "-d", f"auto_prepend_file={PHP_AUTOLOAD}", HERE / "php/driver.php"]
    program = ROOT / ".tools/go-driver"
    subprocess.run([require("go"), "build", "-buildvcs=false", "-o", program], cwd=HERE / "go", check=True)
    return [program]


class Driver(subprocess.Popen):
    """`await driver.call("trigger", channels=[...], ...)` makes that call of the SDK."""

    def __init__(self, language, address, secret=APP.secret):
        arguments = [*command(language), address, APP.id, APP.key, secret, MASTER_KEY]
        super().__init__(arguments, stdin=subprocess.PIPE, stdout=subprocess.PIPE, encoding="utf-8")
        self.language = language

    async def call(self, call, **arguments):
        print(json.dumps({"call": call, **arguments}), file=self.stdin, flush=True)
        answer = json.loads(await asyncio.to_thread(self.stdout.readline))
        if "error" in answer:
            raise SdkError(answer["error"])
        return answer["result"]
