import ctypes
import io
import os
import random
import shutil
import subprocess
import time

import pytest
from rich.console import Console

from nvs_cli.interrupts import reliable_interrupts
from nvs_cli.reporters import LineReporter, LiveReporter
from nvs_cli.text import printable, quoted


def test_ordinary_names_in_any_script_are_left_alone():
    for name in ["Füchse/狐\u3000.jpg", "9.41\u202fAM.png", "نیم\u200cرخ", "C:\\photos\\[1].png", "🦊"]:
        assert printable(name) == name
    assert printable("a\x1b[0m\r\x07\udcff") == r"a\x1b[0m\r\x07\udcff"


@pytest.mark.skipif(os.name == "nt" or not shutil.which("bash"), reason="needs bash")
def test_a_shell_reads_a_quoted_word_back_exactly():
    generator = random.Random(0)
    words = ["".join(generator.choices("a7 '\"\\$`*~!;#\n\t\x1bé\u202e\udcff", k=6)) for _ in range(200)]
    line = " ".join(map(quoted, words))
    assert printable(line) == line
    echoed = subprocess.run(["bash", "-c", f"printf '%s\\0' {line}"], capture_output=True, check=True).stdout
    assert echoed.split(b"\0")[:-1] == [os.fsencode(word) for word in words]


def test_a_log_gets_a_line_now_and_then(capsys):
    now = 0
    with LineReporter(lambda: now).task("Rendering") as stage:
        for now in range(25):
            stage.update(now / 25, f"{now}/25")
    assert capsys.readouterr().err.splitlines() == [
        "Rendering...",
        "Rendering: 40%  10/25  15 s left",
        "Rendering: 80%  20/25  5 s left",
        "Rendering: 24/25  (24 s)",
    ]


def test_the_live_display_shows_the_state_and_takes_no_text_for_markup():
    screen = io.StringIO()
    reporter = LiveReporter(Console(file=screen, force_terminal=True, width=100, _environ={"TERM": "xterm"}))
    with reporter.display, reporter.task("Reading [/b]\x1b]0;") as stage:
        stage.update(0.5, "step 1,200  PSNR 27.3 dB [red]\x07", 75)
        reporter.display.refresh()
        reporter.note("[/bold] :fox_face: \x1b[2J")
    drawn = screen.getvalue()
    assert r"step 1,200  PSNR 27.3 dB [red]\x07  1 min 15 s left" in drawn
    assert r"Reading [/b]\x1b]0;" in drawn
    assert r"[/bold] :fox_face: \x1b[2J" in drawn
    assert "\x1b[?25h" in drawn  # the cursor is back


@pytest.mark.parametrize("afterwards", [lambda: None, lambda: 1 / 0, lambda: [time.sleep(0.01) for _ in range(6000)]])
def test_ctrl_c_inside_a_callback_from_c_is_not_lost(afterwards, capsys):
    @ctypes.CFUNCTYPE(None)
    def callback():
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), reliable_interrupts():
        callback()
        afterwards()
    assert capsys.readouterr().err == ""
