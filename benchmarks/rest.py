"""All processes' memory at a first start, with Prometheus scraping, and after the console was used."""

import os
import time
from array import array
from pathlib import Path

import psutil

from benchmarks.rig import PinnedServer, Scorecard, begin, show

MB, PAGE = 1024 * 1024, os.sysconf("SC_PAGE_SIZE")
_PRESENT_OF_A_FILE = 1 << 63 | 1 << 61  # Bits of /proc/PID/pagemap.


def file_pages(pid):
    """Each page of a file that the process has in memory."""
    with Path(f"/proc/{pid}/pagemap").open("rb", buffering=0) as pagemap:
        for line in Path(f"/proc/{pid}/maps").read_text().splitlines():
            span, _, offset, device, inode, *_ = line.split()
            if inode != "0":
                start, end = (int(each, 16) // PAGE for each in span.split("-"))
                entries = array("Q", os.pread(pagemap.fileno(), (end - start) * 8, start * 8))
                for page, entry in enumerate(entries, int(offset, 16) // PAGE):
                    if entry & _PRESENT_OF_A_FILE == _PRESENT_OF_A_FILE:
                        yield device, inode, page


def weigh(server, label):
    """PSS divides a library among all who use it, this script too. The second figure counts it whole."""
    keeper = psutil.Process(server.process.pid)
    family = [keeper, *keeper.children(recursive=True)]
    maps = [each for process in family for each in process.memory_maps()]
    files = {page for process in family for page in file_pages(process.pid)}
    pss, alone = sum(each.pss for each in maps), sum(each.anonymous for each in maps) + len(files) * PAGE
    return {f"{label}, PSS, MB": pss / MB, f"{label}, sharing with no other program, MB": alone / MB}


def scrape(server, seconds):
    for _ in range(seconds // 15):
        server.console_get("/metrics")
        time.sleep(15)


def measure(tls, options, card):
    def judge(label):
        for name, size in weigh(server, f"{kind}, {label}").items():
            card.at_most(name, size, 65 if tls else 50)

    kind = "TLS" if tls else "plain"
    with PinnedServer(tls, apps=None) as server:
        judge("just started")
        scrape(server, options.scraped)
        judge("scraped")
        began = time.monotonic()
        server.console_get("/api/v1/apps")
        card.at_most(f"{kind}, the console's first answer, s", time.monotonic() - began, 2)
        (dashboard,) = psutil.Process(server.child_pid("console")).children()
        show(f"{kind}, the processor time that it took, s", sum(dashboard.cpu_times()[:2]))
        for path in ("/", "/api/v1/health", "/api/v1/charts", "/api/v1/activity", "/api/v1/accounts"):
            server.console_get(path)
        for name, size in weigh(server, f"{kind}, with the console open").items():
            show(name, size)
        scrape(server, options.closed)
        judge(f"{options.closed} s after closing it")


if __name__ == "__main__":
    options, card = begin(__doc__, scraped=30, closed=75), Scorecard()
    for tls in (False, True):
        measure(tls, options, card)
    card.exit()
