import io
import json
import re
import subprocess
import sys

import pytest
import torch
from rich.cells import cell_len

import mdm_kernels as mk
from mdm_kernels.cli import main
from tests.models.samples import ROOT, TINY, command, refusal

CURSOR = re.compile(r"\r|\x1b\[(1A|2K|\?25l)")
LINEAR = mk.schedules.Linear(1e-3)


def records(capsys, *words):
    status, out, err = command(capsys, "generate", "--format", "jsonl", *words)
    assert status == 0, err
    return [json.loads(line) for line in out.splitlines()]


def test_a_pipe_gets_plain_text_and_the_printed_seed_repeats_it(capsys):
    words = ["generate", "--prompt", "And the king", "--length", 8]
    status, out, err = command(capsys, *words)
    assert status == 0
    assert out.startswith("And the king")
    assert "\x1b" not in out + err
    assert f"backend {mk.backends.available('cpu')[0]}" in err
    assert command(capsys, *words, "--quiet", "--seed", re.search(r"seed (\d+)", err)[1])[1:] == (out, "")


@pytest.mark.slow
def test_it_runs_with_no_extras_installed(capsys):
    words = ["generate", "--length", "6", "--seed", "1"]
    extras = ["huggingface_hub", "transformers", "tqdm", "scipy", "webencodings"]
    script = f"import sys; sys.modules.update(dict.fromkeys({extras})); from mdm_kernels.cli import main; main({words})"
    child = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, cwd=ROOT, check=True)
    assert child.stdout == command(capsys, *words)[1], child.stderr


def test_json_lines_keep_any_prompt_and_mark_what_was_given(capsys):
    prompt = 'a "b"\n\x1b[2J\u2028é'
    (record,) = records(capsys, "--prompt", prompt, "--length", 3)
    assert record["input"] == prompt
    assert record["text"].startswith(prompt)
    assert set(record["order"][:-3]) == {-1}
    assert sorted(record["order"][-3:]) == [0, 1, 2]
    assert all(value < 0 for value in record["logprobs"][-3:])
    assert record["biased"] is False


def test_a_sample_depends_on_its_seed_alone(capsys, tmp_path):
    """Catches seeds that follow the batch, padding that leaks, and near seeds that share samples."""
    (tmp_path / "prompts").write_bytes("1 2 3\r\n\r\n4 5 6 7 8 9 10\r\n".encode("utf-16"))
    words = ["--model", TINY, "--length", 5]
    together = records(
        capsys, *words, "--prompt-file", tmp_path / "prompts", "--samples", 2, "--batch-size", 3, "--seed", 0
    )
    assert [len(record["tokens"]) for record in together] == [8, 8, 12, 12]
    assert len({record["text"] for record in together}) == 4
    assert not {1, 2, 3} & {record["seed"] for record in together}
    for record in together:
        (alone,) = records(capsys, *words, "--prompt", record["input"], "--seed", record["seed"])
        assert alone["tokens"] == record["tokens"]


def test_infilling_changes_the_gaps_alone(capsys):
    (record,) = records(capsys, "--model", TINY, "--infill", "[MASK] 7 8 [MASK*2] 9")
    assert re.fullmatch(r"\d+ 7 8 \d+ \d+ 9", record["text"])


CONFIDENCE, ANCESTRAL = "--sampler confidence", "--sampler ancestral"
#: Flags, and the keywords of mk.generate that they mean.
FLAGS = {
    "--steps 4": {"sampler": mk.FirstHitting(4)},
    "--steps 4 --solver extrapolation": {"sampler": mk.FirstHitting(4, solver="extrapolation")},
    "--steps 4 --solver predictor-corrector": {"sampler": mk.FirstHitting(4, solver="predictor_corrector")},
    f"{ANCESTRAL} --times 1,0.3,0": {"sampler": mk.Ancestral(times=(1, 0.3, 0))},
    f"{ANCESTRAL} --steps 5 --remask cap --eta 0.3": {"sampler": mk.Ancestral(5, remask="cap", eta=0.3)},
    f"{ANCESTRAL} --steps 5 --remask loop --eta 0.3 --loop 0.8,0.2,0.6": {
        "sampler": mk.Ancestral(5, remask="loop", eta=0.3, loop=(0.8, 0.2, 0.6))
    },
    "--sampler confidence --steps 3 --counts cosine --noise 4.5 --anneal": {
        "sampler": mk.Confidence(3, counts="cosine", noise=4.5, anneal=True)
    },
    "--sampler confidence --steps 5 --remask p2 --eta 1.5": {"sampler": mk.Confidence(5, remask="p2", eta=1.5)},
    "--sampler confidence --edit 0.1 --edit-steps 2": {"sampler": mk.Confidence(edit=0.1, edit_steps=2)},
    f"{ANCESTRAL} --steps 5 --gumbel-cap 1": {"sampler": mk.Ancestral(5), "method": "gumbel", "gumbel_cap": 1.0},
    f"{CONFIDENCE} --steps 3 --rank margin": {"sampler": mk.Confidence(3, rank="margin")},
    f"{CONFIDENCE} --threshold 0.04": {"sampler": mk.Confidence(threshold=0.04)},
    f"{CONFIDENCE} --factor 4": {"sampler": mk.Confidence(factor=4.0)},
    f"{CONFIDENCE} --rank entropy --entropy-bound 8": {"sampler": mk.Confidence(rank="entropy", entropy_bound=8.0)},
    f"{CONFIDENCE} --rank-scores processed --round-to bfloat16 --top-k 2": {
        "sampler": mk.Confidence(scores="processed", round_to=torch.bfloat16),
        "top_k": 2,
    },
    CONFIDENCE + "".join(f" --last {token}" for token in range(20)): {"sampler": mk.Confidence(last=tuple(range(20)))},
    "--schedule polynomial:3": {"schedule": mk.schedules.Polynomial(3)},
    "--block-length 4 --guidance 1.5 --shift-logits": {"block_length": 4, "guidance": 1.5, "shift_logits": True},
    "--temperature 0.5 --scores raw --method gumbel": {"temperature": 0.5, "scores": "raw", "method": "gumbel"},
    "--min-p 0.5 --exclude 3 --exclude 4 --backend reference": {"min_p": 0.5, "exclude": [3, 4]},
    "--allow 3 4 --allow 5": {"allowed": torch.isin(torch.arange(41), torch.tensor([3, 4, 5]))},
    "--bias 3=2.5 4=-1": {"bias": torch.tensor([0, 0, 0, 2.5, -1] + [0] * 36)},
    "--repetition-penalty 3 --presence-penalty 0.5": {"process": mk.Penalty(repetition=3, presence=0.5)},
    "--frequency-penalty -2": {"process": mk.Penalty(frequency=-2)},
    "--temperature 2 --final-temperature 0": {"temperature": lambda revealed: 2 - 2 * revealed},
    "--block-length 4 --block-align absolute": {"block_length": 4, "block_align": "absolute"},
    "--top-k 9 --top-p 0.3 --filter-order top_p_first --top-p-boundary drop": {
        "top_k": 9,
        "top_p": 0.3,
        "filter_order": "top_p_first",
        "top_p_boundary": "drop",
    },
}


@pytest.mark.parametrize("flags", FLAGS, ids=lambda flags: flags[:60])
def test_flags_mean_what_the_python_keywords_do(capsys, flags):
    """Catches a flag that is parsed and then dropped."""
    (record,) = records(capsys, "--model", TINY, "--prompt", "1 2", "--seed", 7, *flags.split())
    model, x, seed = mk.models.MDM.from_pretrained(TINY), torch.tensor([[1, 2] + [40] * 10]), torch.tensor([7])
    expected = mk.generate(model, x, mask_id=40, seed=seed, **{"schedule": LINEAR, **FLAGS[flags]})
    assert record["tokens"] == expected.tokens[0].tolist()
    assert record["order"] == expected.order[0].tolist()
    assert record["logprobs"][2:] == pytest.approx(expected.logprobs[0, 2:].tolist(), abs=1e-5)
    assert record["logprobs"][2:] != pytest.approx(model.generate(x, seed=seed).logprobs[0, 2:].tolist(), abs=1e-5)


def test_a_stop_ends_each_sample_and_the_summary_counts_what_was_done(capsys):
    words = ["--model", TINY, "--seed", 0, "--samples", 3, "--block-length", 1, "--allow", 3, 4]
    whole = [record["tokens"] for record in records(capsys, *words)]
    expected = [tokens[: tokens.index(4) + 1] for tokens in whole]
    _, out, err = command(capsys, "generate", *words, "--stop", 4)
    assert out == "\n\n".join(" ".join(map(str, tokens)) for tokens in expected) + "\n"
    assert f" {sum(map(len, expected))} tokens in {max(map(len, expected))} model calls" in err
    assert [record["tokens"] for record in records(capsys, *words, "--stop", 4)] == expected


@pytest.mark.parametrize("lookahead", [4, "auto"])
def test_lookahead_keeps_the_text_and_the_summary_has_the_real_calls(capsys, monkeypatch, lookahead):
    words = ["generate", "--length", 24, "--seed", 0, "--method", "gumbel", "--dtype", "float64"]
    plain = command(capsys, *words)[1]
    calls = []
    logits_at = mk.models.MDM.logits_at
    monkeypatch.setattr(mk.models.MDM, "logits_at", lambda *arguments: calls.append(1) or logits_at(*arguments))
    _, out, err = command(capsys, *words, "--lookahead", lookahead)
    assert out == plain
    assert f"in {len(calls)} model calls (24 steps)" in err
    assert len(calls) < 24 or lookahead == "auto"


def test_the_cap_is_labelled_as_biased_even_when_quiet(capsys):
    _, out, err = command(capsys, "generate", "--model", TINY, "--gumbel-cap", 16.6, "--quiet", "--format", "jsonl")
    assert "BIASED" in err
    assert json.loads(out)["biased"] is True


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--length", 10**9], "fewer new tokens"),
        (["--prompt", "word " * 99], "shorten the prompt"),
        (["--prompt", "caf\udce9"], "not valid Unicode"),
        (["--prompt", "a", "--infill", "[MASK]"], "not allowed with"),
        (["--infill", "[MASK]", "--length", 3], "--length does not apply"),
        (["--infill", "[MASK*9999999999]"], "shorten the template"),
        (["--prompt-file", "no such file"], "no such file"),
        (["--threshold", 0.9], "--threshold needs --sampler confidence"),
        (["--sampler", "ancestral"], "steps"),
        (["--gumbel-cap", 5, "--method", "inverse_cdf"], "contradicts"),
        (["--schedule", "polynomial"], "polynomial:2"),
        (["--exclude", "two words"], "one token's text"),
        (["--exclude", 99999], "last id"),
        (["--allow", "xqzzy"], "--allow takes an id or one token's text"),
        (["--allow", ""], "0 tokens"),
        (["--allow"], "at least one"),
        (["--stop", 99999], "last id"),
        (["--bias", "xqzzy=1"], "--bias takes an id"),
        (["--bias", "3"], "A=-2.5"),
        (["--bias", "3=nan"], "expected a number"),
        (["--bias", "3=1", "3=2"], "both 1 and 2"),
        (["--allow", 3, "--exclude", 3], "contradicts --exclude"),
        (["--allow", 3, "--stop", 4], "not among the allowed"),
        (["--allow", 3, "--bias", "4=1"], "not among the allowed"),
        (["--model", TINY, "--allow", 40], "never draws"),
        (["--model", TINY, *(f"--exclude={token}" for token in range(40))], "no token to draw"),
        (["--standard-residues"], "needs a protein model"),
        (["--format", "fasta", "--prompt", "And he", "--length", 1], "holds ' '"),
        (["--block-align", "absolute"], "needs"),
        (["--shift-logits", "--no-shift-logits"], "not allowed with"),
        (["--cache", "exact"], "cache"),
        (["--cache", "dual", "--lookahead", 4], "cache"),
        (["--lookahead", 0], "--lookahead"),
        (["--mask-id", 3], "leave out --mask-id"),
        (["--repetition-penalty", 0], "--repetition-penalty"),
        (["--samples", 10**9, "--batch-size", 10**9], "--batch-size"),
        (["--temperature", -1], "--temperature"),
        (["--backend", "cuda"], "cuda"),
        (["--model", "./no/such/folder"], "no model folder"),
        (["--model", TINY / "config.json"], "name the folder"),
        (["--model", TINY.parent], "not a checkpoint"),
        (["--model", TINY, "--prompt", "words"], "no tokenizer"),
    ],
)
def test_bad_input_is_one_line(capsys, words, message):
    assert message in refusal(capsys, "generate", *words)


@pytest.fixture
def frames_on_a_terminal(monkeypatch):
    """What `generate` draws on a screen of the given size, frame by frame, and what it leaves there."""

    def run(*words, columns=80, lines=24):
        screen = io.TextIOWrapper(io.BytesIO(), encoding="utf-8")
        screen.isatty = lambda: True
        with monkeypatch.context() as patch:
            patch.setattr(sys, "stdout", screen)
            patch.setattr("mdm_kernels.cli._session._FRAME_SECONDS", 0)
            for name, value in {"TERM": "xterm", "COLUMNS": columns, "LINES": lines}.items():
                patch.setenv(name, str(value))
            assert main(["generate", *words, "--pace", "0", "--seed", "0"]) == 0
        drawn, final = screen.buffer.getvalue().decode().split("\x1b[?25h")  # The cursor comes back at the end.
        return [CURSOR.sub("", frame) for frame in drawn.split("\r") if "tokens" in frame], CURSOR.sub("", final)

    return run


def test_a_terminal_sees_the_text_fill_in_and_no_control_code_or_markup_from_the_prompt(frames_on_a_terminal):
    frames, final = frames_on_a_terminal("--prompt", "\x1b]0;title\x07[b]:smile:", "--length", "5")
    assert [frame.count("░░") for frame in frames[:5]] == [4, 3, 2, 1, 0]
    assert final.startswith(r"\x1b]0;title\x07[b]:smile:")
    assert "\x1b" not in "".join([*frames, final])


def test_a_frame_fits_the_screen_and_follows_the_first_gap(frames_on_a_terminal):
    """A line that the terminal wraps or scrolls by itself would leave a stale row behind on every frame."""
    words = ["--prompt", "漢字" * 6, "--length", "20", "--block-length", "1"]
    frames, _ = frames_on_a_terminal(*words, columns=16, lines=5)
    assert all("░" in frame for frame in frames[:19])
    assert max(frame.count("\n") for frame in frames) < 5
    assert max(cell_len(line) for frame in frames for line in frame.split("\n")) <= 16
