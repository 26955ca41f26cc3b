"""`chat`, from a pipe and on a pseudo-terminal."""

import io
import os
import re
import select
import subprocess
import sys

import pytest
import torch

from mdm_kernels.cli._sampling import sample_seed
from mdm_kernels.models import TextModel, load
from tests.models import families
from tests.models.samples import ROOT, TINY, command, refusal

ESCAPE = families.tokenizer().encode("\x1b")[0]
LETTERS = ["--allow", *"abcdef", "--no-default-stop"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return families.checkpoint(tmp_path_factory.mktemp("chat"), "sdar")[0]


@pytest.fixture
def sent(monkeypatch):
    """The contents of the messages behind each finished reply. A message "^C" is interrupted the first time."""
    conversations = []
    interrupted = []
    chat = TextModel.chat

    def recording(self, messages, *arguments, **options):
        if messages[-1]["content"] == "^C" and not interrupted:
            interrupted.append(True)
            raise KeyboardInterrupt
        reply = chat(self, messages, *arguments, **options)
        conversations.append([message["content"] for message in messages])
        return reply

    monkeypatch.setattr(TextModel, "chat", recording)
    return conversations


@pytest.fixture
def talk(capsys, monkeypatch, folder):
    def run(data, *words, typed=False):
        stdin = io.TextIOWrapper(io.BytesIO(data), encoding="utf-8")
        stdin.isatty = lambda: typed
        monkeypatch.setattr(sys, "stdin", stdin)
        monkeypatch.setattr("mdm_kernels.cli._keyboard.no_echo", io.StringIO)
        return command(capsys, "chat", "--model", folder, "--length", 4, "--seed", 5, *words)

    return run


def test_a_pipe_gets_the_librarys_replies_to_the_growing_history(talk, folder):
    status, out, err = talk(b"\xef\xbb\xbfHi\r\n\n/clear\n", "--system", "Be brief.", "--quiet", *LETTERS)
    model = load(folder)
    allowed = torch.isin(torch.arange(model.vocab_size), torch.tensor(model.encode("abcdef")))
    history = [{"role": "system", "content": "Be brief."}]
    for number, question in enumerate(["Hi", "/clear"]):
        history.append({"role": "user", "content": question})
        reply = model.chat(history, 4, allowed=allowed, seed=torch.tensor([sample_seed(5, number)]))
        history.append({"role": "assistant", "content": reply.text})
    assert (status, out, err) == (0, f"{history[2]['content']}\n\n{history[4]['content']}\n\n", "")


@pytest.mark.parametrize(
    ("encoding", "flags"),
    [("utf-16", []), ("utf-16-be", ["--encoding", "utf-16-be"]), ("cp1252", ["--encoding", "cp1252"])],
)
def test_a_pipe_is_decoded_by_its_mark_or_by_the_flag(talk, sent, encoding, flags):
    assert talk("café\r\nnaïve".encode(encoding), *flags, *LETTERS)[0] == 0
    assert sent[-1][::2] == ["café", "naïve"]


def test_utf_16_with_no_mark_gets_no_reply(talk, sent):
    assert talk("one\ntwo\n".encode("utf-16-le"), *LETTERS)[:2] == (2, "")


def test_a_reply_says_when_it_was_cut_off_and_hides_its_stop_token(talk):
    assert "cut off after 4 tokens" in talk(b"Hi\n", *LETTERS)[2]
    _, out, err = talk(b"Hi\n", "--bias", "<|im_end|>=99")
    assert out == "\n\n"
    assert "cut off" not in err


def test_stop_text_ends_a_reply_and_stays_out_of_the_history(talk, sent):
    whole = talk(b"Hi\n", *LETTERS)[1]
    _, out, err = talk(b"Hi\nagain\n", *LETTERS, "--stop-text", whole[2:4], "--seed", 5)
    kept = whole[: whole.index(whole[2:4])]
    assert (out.split("\n")[0], sent[-1][1]) == (kept, kept)
    assert err.count("cut off") < 2


def test_a_model_cannot_send_an_escape(talk):
    assert talk(b"Hi\n", "--allow", ESCAPE, "--no-default-stop")[1] == r"\x1b" * 4 + "\n\n"


@pytest.mark.parametrize(("bad", "cause"), [(b"x" * 300, "more than the 256"), (b"caf\xe9", "byte 0xe9")])
def test_a_failed_message_is_one_line_and_changes_nothing_else(talk, bad, cause):
    status, out, err = talk(b"one\n" + bad + b"\ntwo\n", "--quiet", *LETTERS)
    assert (status, out) == (2, talk(b"one\ntwo\n", *LETTERS)[1])
    assert cause in err
    assert err.count("\n") == 1


def test_dropping_the_oldest_exchange_makes_room_for_a_retry(talk, sent):
    lines = [b"a" * 120, b"b", b"c" * 100, b"/drop", b"/retry"]
    status, _, err = talk(b"\n".join(lines), *LETTERS, typed=True)
    assert (status, err.count("error: ")) == (0, 1)
    assert [contents[::2] for contents in sent] == [["a" * 120], ["a" * 120, "b"], ["b", "c" * 100]]


def test_commands_edit_the_history_and_keep_the_system_message(talk, sent):
    lines = b"/retry\n/undo\na\nb\\\nc\n/retry\nd\n/undo\n^C\n/retry\n/clear\ne\n"
    assert talk(lines, "--system", "S", *LETTERS, typed=True)[0] == 0
    assert {contents[0] for contents in sent} == {"S"}
    questions = [contents[1::2] for contents in sent]
    assert questions == [["a"], ["a", "b\nc"], ["a", "b\nc"], ["a", "b\nc", "d"], ["a", "b\nc", "^C"], ["e"]]


def test_an_interrupt_ends_a_piped_chat(talk, sent):
    assert talk(b"^C\nmore\n")[:2] == (130, "")


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{% for %}", "failed on line 1"),
        ("{{ raise_exception('No system role\x1b[2J') }}", r"No system role\x1b[2J"),
        ("{{ messages[-1].content }}", "ignores a system message"),
    ],
)
def test_a_bad_template_is_refused_before_a_message_is_read(capsys, tmp_path, template, cause):
    folder = families.checkpoint(tmp_path, "dream")[0]
    families.tokenizer(template).save_pretrained(folder)
    capsys.readouterr()  # Saving shows a progress bar.
    assert cause in refusal(capsys, "chat", "--model", folder, "--system", "Be brief.")


def test_what_could_never_work_is_refused_before_a_message_is_read(capsys, folder):
    assert "no chat template" in refusal(capsys, "chat", "--model", TINY)
    assert "more than the 256" in refusal(capsys, "chat", "--model", folder, "--length", 999)
    assert "guidance" in refusal(capsys, "chat", "--model", folder, "--guidance", "nan")


@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")
@pytest.mark.slow
def test_on_a_terminal_a_reply_fills_in_ctrl_c_stops_it_and_ctrl_d_leaves(folder):
    termios = pytest.importorskip("termios")
    controller, terminal = os.openpty()
    words = ["chat", "--model", str(folder), "--length", "200", "--pace", "60", "--allow", str(ESCAPE)]
    script = (
        "import fcntl, signal, sys, termios; fcntl.ioctl(0, termios.TIOCSCTTY, 0)\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        f"from mdm_kernels.cli import main; sys.exit(main({[*words, '--no-default-stop']}))"
    )
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal)
    environment = os.environ | {"TERM": "xterm", "PYTHONUTF8": "1", "INPUTRC": os.devnull}
    child = subprocess.Popen(
        [sys.executable, "-c", script], cwd=ROOT, env=environment, start_new_session=True, **streams
    )

    def read_until(pattern):
        seen = b""
        while not re.search(pattern, seen, re.DOTALL):
            assert select.select([controller], [], [], 120)[0], seen
            seen += os.read(controller, 65536)
        return seen

    try:
        read_until(rb"leaves.*> ")
        os.write(controller, b"Hi\n")
        frames = read_until(rb"\\x1b.*of 200 tokens.*of 200 tokens")
        assert "░░".encode() in frames
        assert b"\x1b" not in re.sub(rb"\x1b\[(1A|2K|\?25l|\?2004l)", b"", frames.partition(b"Hi")[2])
        os.write(controller, b"\x03")
        assert b"^C" not in read_until(rb"stopped.*> ")
        os.write(controller, b"\x04")
        read_until(rb"0 tokens in 0 model calls")
        assert child.wait(120) == 0
        assert termios.tcgetattr(terminal)[3] & termios.ECHO
    finally:
        child.kill()
        child.wait()
        os.close(controller)
        os.close(terminal)
