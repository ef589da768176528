"""The display, on a real terminal device and in a real kernel."""

import io
import os
import re
import select
import subprocess
import sys
import threading
import time

import numpy as np
import psutil
import pytest
from jupyter_client.manager import start_new_kernel

from lakm_scale import InputError, LearningAugmentedKMeans, Progress
from lakm_scale.display import progress
from lakm_scale.display.meter import ProgressFrame, ProgressMeter
from lakm_scale.display.progress import open_progress, report_phase, show_notice
from lakm_scale.display.terminal import TerminalRenderer

TIMEOUT_SECONDS = 120


def test_frame_reports_rows_rate_and_remaining_time():
    meter = ProgressMeter("rows", now=0)
    meter.record_event(Progress("assign", 0, 10**8), now=4)
    meter.record_event(Progress("assign", 25_000_000, 10**8), now=5)
    assert meter.make_frame(6) == ProgressFrame("assign", 0.25, "25M of 100M rows, 12.5M/s, 0:06 left")
    meter.record_event(Progress("assign", 10**8, 10**8), now=9)
    assert meter.make_frame(3700) == ProgressFrame("assign", None, "1:01:40 so far")
    meter.record_event(Progress("convert", 0, None), now=10)
    meter.record_event(Progress("convert", 999_999, None), now=12)
    assert meter.make_frame(12) == ProgressFrame("convert", None, "1M rows, 500k/s, 0:12 so far")


def test_rate_uses_sliding_window():
    meter = ProgressMeter("rows", now=0)
    meter.record_event(Progress("convert", 0, 1000), now=0)
    for second in range(1, 31):
        meter.record_event(Progress("convert", 500 + 2 * second, 1000), now=second)
    assert meter.make_frame(30).status_text == "560 of 1k rows, 2/s, 3:40 left"


class PseudoTerminal:
    def __init__(self):
        self.reader, writer = os.openpty()
        self.stream = os.fdopen(writer, "w", encoding="utf-8")
        self.output = b""

    def wait_for(self, text):
        while text.encode() not in re.sub(rb"\x1b\[[\d;]*m", b"", self.output):
            assert select.select([self.reader], [], [], TIMEOUT_SECONDS)[0], self.output
            self.output += os.read(self.reader, 4096)

    def read_output(self):
        """Return the raw output, and the lines that remain on the screen after cursor movements and erasures."""
        print("end", file=self.stream, flush=True)
        self.wait_for("end\r\n")
        written = self.output.decode().removesuffix("end\r\n")
        lines = [""]
        row = 0
        for token in re.findall(r"\x1b\[[\d;?]*\w|.|\n", written):
            if token == "\n":
                row += 1
                lines.append("")
            elif token == "\x1b[1A":
                row -= 1
            elif token == "\x1b[2K":
                lines[row] = ""
            elif token.isprintable():
                lines[row] += token
        return written, [*"\n".join(lines).rstrip("\n").split("\n"), lines[row]]


@pytest.fixture
def terminal(monkeypatch):
    monkeypatch.setattr(progress, "DISPLAY_DELAY_SECONDS", 0)
    monkeypatch.setattr(progress, "_REFRESH_INTERVAL_SECONDS", 0.01)
    monkeypatch.setattr(progress, "_shown_notices", set())
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "100")
    monkeypatch.setenv("NO_COLOR", "1")  # only the completed part of the bar is drawn
    device = PseudoTerminal()
    with device.stream:
        yield device
    os.close(device.reader)


def test_terminal_shows_each_phase_and_is_cleared(terminal, monkeypatch):
    monkeypatch.setattr(sys, "stderr", terminal.stream)
    with pytest.raises(KeyboardInterrupt), open_progress(True) as callback:
        callback(Progress("assign", 0, 200))
        callback(Progress("assign", 100, 200))
        terminal.wait_for(f"assign   {'━' * 12}{' ' * 12} 100 of 200 rows")
        with open_progress(True) as overlapping:
            overlapping(Progress("hidden", 1, 2))
            show_notice("Compiling.")
            show_notice("Compiling.")
        report_phase(callback, "refine")
        terminal.wait_for("refine")
        raise KeyboardInterrupt
    written, lines = terminal.read_output()
    assert lines == ["Compiling.", ""]
    assert "hidden" not in written


def test_terminal_escapes_markup_and_keeps_cursor_visible(terminal, monkeypatch):
    monkeypatch.setattr(sys, "stderr", terminal.stream)
    with open_progress(True) as callback:
        show_notice("[red]:smile:\x1b[2J")
        callback(Progress("[/b]\x1b[2J", 1, 2))
        terminal.wait_for(r"[/b]\x1b[2J")
        assert terminal.output.rfind(b"\x1b[?25h") > terminal.output.rfind(b"\x1b[?25l")
    assert terminal.read_output()[1] == [r"[red]:smile:\x1b[2J", ""]


def test_renderer_ignores_closed_terminal(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    reader, writer = os.openpty()
    with io.TextIOWrapper(io.FileIO(writer, "w"), encoding="utf-8", write_through=True) as stream:
        renderer = TerminalRenderer(stream)
        renderer.draw_frame(ProgressFrame("assign", 0.5, "1 of 2 rows"))
        os.close(reader)
        with pytest.raises(OSError, match="Input/output error"):
            os.write(writer, b"x")
        renderer.print_notice("Compiling.")
        renderer.draw_frame(ProgressFrame("assign", None, "0:02 so far"))
        renderer.clear_output()


def test_display_libraries_are_imported_lazily():
    script = "import sys, lakm_scale.cli, lakm_scale.display.progress; print({'rich', 'jinja2'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"


@pytest.mark.parametrize("case", ["short", "off", "callback"])
def test_terminal_output_is_suppressed(case, terminal, monkeypatch):
    monkeypatch.setattr(sys, "stderr", terminal.stream)
    monkeypatch.setattr(progress, "DISPLAY_DELAY_SECONDS", TIMEOUT_SECONDS if case == "short" else 0)
    with open_progress({"short": True, "off": False, "callback": lambda event: None}[case]) as callback:
        callback(Progress("assign", 1, 2))
        show_notice("Compiling.")
        time.sleep(0.05)
    show_notice("No job is running.")
    assert terminal.read_output()[0] == ""


def test_no_output_to_pipe(terminal, capfd):
    with open_progress(True):
        show_notice("Compiling.")
        time.sleep(0.05)
    assert capfd.readouterr() == ("", "")


def test_callback_receives_row_counts_on_calling_thread(small_partitions):
    events = []
    model = LearningAugmentedKMeans(2, progress=lambda event: events.append((threading.get_ident(), event)))
    model.fit(np.random.default_rng(0).normal(size=(5000, 4)))
    assert {(thread, event.total_rows) for thread, event in events} == {(threading.get_ident(), 5000)}
    assert events[-1][1] == ("assign", 5000, 5000)
    with pytest.raises(InputError, match="progress must be"):
        model.set_params(progress="yes").fit([[0], [1]])


# About ten minutes of arithmetic, if nothing stops it: one small file, under 2,000 names, against 4,096 centers.
LONG_JOB = """
import os
import numpy as np
from lakm_scale import LearningAugmentedKMeans

np.save("rows.npy", rows := np.random.default_rng(0).integers(256, size=(2**16, 64), dtype="uint8"))
os.mkdir("scratch"), os.mkdir("shards")
for shard in range(2000):
    os.link("rows.npy", f"shards/{shard}.npy")
model = LearningAugmentedKMeans(method="mean", progress=False, n_jobs=2).fit(rows[:4096], np.arange(4096))
model.set_params(progress=True, client=address, scratch_dir="scratch").predict("shards")
"""


def wait_until_idle(processes):
    """Return whether `processes` use under 0.15 s of CPU time in one of the next 20 seconds."""

    def get_cpu_seconds():
        return sum(sum(process.cpu_times()[:2]) for process in processes)

    for _ in range(20):
        before = get_cpu_seconds()
        time.sleep(1)
        if get_cpu_seconds() - before < 0.15:
            return True
    return False


@pytest.mark.slow
@pytest.mark.parametrize("executor", ["threads", "cluster"])
def test_notebook_shows_bar_and_interrupt_stops_job(executor, tmp_path, request, monkeypatch):
    client = request.getfixturevalue("client") if executor == "cluster" else None
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    manager, kernel = start_new_kernel(TIMEOUT_SECONDS, cwd=tmp_path)
    display_messages = []

    def wait_for(condition):
        while True:
            message = kernel.get_iopub_msg(timeout=TIMEOUT_SECONDS)
            content = message["content"]
            assert content.get("ename", "KeyboardInterrupt") == "KeyboardInterrupt", content
            if "data" in content:
                display_messages.append(message)
            if condition(content):
                return

    try:
        cell = kernel.execute(f"address = {client and client.scheduler.address!r}{LONG_JOB}")
        wait_for(lambda content: "left" in content.get("data", {}).get("text/plain", ""))
        assert re.search(
            r"predict: \S+ of 131M rows, \S+/s, [\d:]+ left", display_messages[-1]["content"]["data"]["text/plain"]
        )
        manager.interrupt_kernel()
        wait_for(lambda content: "ename" in content)
        wait_for(lambda content: content.get("execution_state") == "idle")
        pids = client.run(os.getpid).values() if client else [manager.provisioner.pid]
        assert wait_until_idle([psutil.Process(pid) for pid in pids])
        assert [message["msg_type"] for message in display_messages].count("display_data") == 1
        assert {message["parent_header"]["msg_id"] for message in display_messages} == {cell}
        assert display_messages[-1]["content"]["data"]["text/html"] == ""
        assert not os.listdir(tmp_path / "scratch")
        reply = kernel.execute_interactive("assert model.predict(rows[5:6]) == 5", timeout=TIMEOUT_SECONDS)
        assert reply["content"]["status"] == "ok"
    finally:
        kernel.stop_channels()
        manager.shutdown_kernel(now=True)
