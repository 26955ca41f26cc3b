"""`mdm-kernels chat`: talk to a diffusion LLM, and watch each reply fill in."""

import argparse
import sys

import torch

import mdm_kernels as mk
from mdm_kernels.cli import _keyboard, _sampling, _session, _text_files, _values, print_error
from mdm_kernels.cli._live_text import harmless

Messages = list[dict[str, str]]

_HELP = """\
/retry  send the last message again      /undo   forget the newest exchange
/drop   forget the oldest exchange       /clear  forget them all
End a line with \\ to go on. Ctrl-C stops a reply, and Ctrl-D leaves."""
#: The messages that each command forgets.
_FORGETTING = {"/undo": slice(-2, None), "/drop": slice(2), "/clear": slice(None)}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = _values.group(parser, "conversation")
    add("--system TEXT", str, "a system message (default: the template's, if it has one)")
    add("--length N", _values.count, "the most tokens in a reply (default: the model's)")
    add("--encoding NAME", _values.encoding, _text_files.ENCODING_HELP)
    _session.add_arguments(parser, pace=0.0, needs_model=True)


def run(args: argparse.Namespace) -> int:
    if sys.stdin is None:
        raise ValueError("standard input is closed, and chat reads its messages there")
    session = _session.Session(args)
    _check_start(session, args)
    _sampling.warn_if_inexact(args)
    is_typed = sys.stdin.isatty()
    if is_typed:
        session.note(_HELP)
    history: Messages = []
    unanswered = None
    replies = status = 0
    for message in _keyboard.messages(args.encoding):
        command = message.strip() if is_typed else None  # From a pipe, every line is text.
        kept = history
        if command in _FORGETTING:
            del history[_FORGETTING[command]]
            session.note(f"(exchanges kept: {len(history) // 2})")
            continue
        if command == "/help" or (command == "/retry" and not unanswered and not history):
            print(_HELP if command == "/help" else "(there is no message to send again)", file=sys.stderr)
            continue
        if command != "/retry":
            unanswered = message
        elif unanswered:
            message = unanswered
        else:
            kept, message = history[:-2], history[-2]["content"]
        try:  # Whatever goes wrong, the conversation stays as it was.
            asked = kept + _message("user", _text_files.cleaned(message, "the message"))
            history = asked + _message("assistant", _reply(session, args, asked, replies))
            replies += 1
            unanswered = None
        except KeyboardInterrupt:
            if not is_typed:
                raise
            print("(stopped; /retry sends it again)", file=sys.stderr)
        except (ValueError, MemoryError, RuntimeError) as error:
            status = 0 if is_typed else 2
            print_error(error, " (the conversation is kept; see /help)" if is_typed else "")
    session.sum_up()
    return status


def _message(role: str, content: str | None) -> Messages:
    return [] if content is None else [{"role": role, "content": content}]


def _check_start(session: _session.Session, args: argparse.Namespace) -> None:
    """Refuse what would fail for every message, before one is typed."""
    model = session.model

    def prompt(system: str | None) -> torch.Tensor:
        return model.chat_prompt(_message("system", system) + _message("user", "?"), args.length)

    x = prompt(args.system)
    if "constraint" in session.options:  # A run that is never stepped checks it against the length.
        mk.Run(model.denoiser, x[None], mask_id=model.mask_id, **model.options(**session.options))
    if args.system is not None and x.equal(prompt(f"{args.system}x")):
        raise ValueError(f"the chat template of {model.name} ignores a system message: leave out --system")


def _reply(session: _session.Session, args: argparse.Namespace, messages: Messages, number: int) -> str:
    seed = [_sampling.sample_seed(session.seed, number)]
    messages = _message("system", args.system) + messages
    with _keyboard.no_echo(), session.watching([{"prompt": ""}], args.pace) as callback:
        reply = session.model.chat(messages, args.length, seed=seed, callback=callback, **session.options)
    ids = reply.generation.tokens[0]
    text = session.model.decode(ids, prompt="")  # Unlike `reply.text`, it keeps a token of --stop.
    session.count(reply.generation)
    _session.print_text(harmless(text))  # For a pipe too, since a chat is often watched through tee.
    print(flush=True)
    if not reply.stopped:
        session.note(f"(cut off after {len(ids)} tokens: raise --length, or shorten the history)")
    return text
