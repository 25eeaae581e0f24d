"""The official Java and Android client, which speaks protocol 5."""

import asyncio
import subprocess
from pathlib import Path

import pytest

from tests.support.services import ROOT, require
from tests.support.waiting import PATIENCE, eventually

pytestmark = pytest.mark.slow

SOURCE = Path(__file__).with_name("java")
CHANNELS = ["java", "private-java", "private-encrypted-java", "presence-java"]


@pytest.fixture
def class_path():
    jars = ROOT / ".tools/java.classpath"
    if not jars.exists() or jars.stat().st_mtime < (SOURCE / "pom.xml").stat().st_mtime:
        jars.unlink(missing_ok=True)
        goal = "org.apache.maven.plugins:maven-dependency-plugin:3.6.1:build-classpath"
        subprocess.run(
            [require("mvn"), "-q", "-B", goal, f"-Dmdep.outputFile={jars}"], cwd=SOURCE, check=True
        )
    return jars.read_text()


@pytest.fixture
async def java_says(class_path, server, backend):
    """`await java_says(count)` gives the next lines of Listener.java, in any order."""
    arguments = [SOURCE / "Listener.java", str(server.port), server.app.key, f"{backend.url}/auth"]
    java = await asyncio.create_subprocess_exec(
        require("java"), "-cp", class_path, *arguments, stdin=subprocess.PIPE, stdout=subprocess.PIPE
    )

    async def lines(count):
        async with asyncio.timeout(3 * PATIENCE):
            return {(await java.stdout.readline()).decode().strip() for _ in range(count)}

    yield lines
    await java.communicate(b"\n")


@pytest.mark.timeout(600)  # The first run downloads Maven's plug-ins.
async def test_the_java_client_uses_every_kind_of_channel(java_says, server, sdk, connect):
    assert await java_says(5) == {"here 1", *(f"subscribed {channel}" for channel in CHANNELS)}

    async def signed_in():
        return (await server.api().get("channels/#server-to-user-jo"))["occupied"]

    await eventually(signed_in)
    sdk.send_to_user("jo", "e", {"n": 1})
    for channel in CHANNELS:
        sdk.trigger(channel, "e", {"n": 1})
    assert await java_says(5) == {f'e {channel} {{"n": 1}}' for channel in [*CHANNELS, "#server-to-user-jo"]}

    ann = await connect(server)
    await ann.subscribe("presence-java", "ann")
    await ann.send("client-ping", "hello", channel="presence-java")
    pong = await ann.expect("client-pong")
    assert (pong["user_id"], pong.payload) == ("jo", {"to": "ann"})
    ann.abort()
    assert await java_says(3) == {"joined ann", "client-ping presence-java hello", "left ann"}
