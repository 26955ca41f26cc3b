"""`mdm-kernels chat`: talk to a diffusion LLM, and watch each reply fill in."""

import argparse
import io
import secrets
import sys
from typing import Any

import torch

from mdm_kernels.cli import _keyboard, _model_flags, _one_line, _sampling, _token_flags, _values
from mdm_kernels.cli._conversation import Conversation
from mdm_kernels.cli._display import Display, Summary
from mdm_kernels.cli._live_text import harmless, screen_lines
from mdm_kernels.models import TextModel

_HELP = """\
/retry  send the last message again      /undo   forget the newest exchange
/drop   forget the oldest exchange       /clear  forget them all
End a line with \\ to go on. Ctrl-C stops a reply, and Ctrl-D leaves."""
_FORGETTING = {
    "/undo": Conversation.forget_newest,
    "/drop": Conversation.forget_oldest,
    "/clear": Conversation.forget_all,
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("conversation").add_argument
    add("--system", metavar="TEXT", help="a system message (default: the template's, if it has one)")
    add("--length", type=_values.integer(1), metavar="N", help="the most tokens in a reply (default: 128, if they fit)")
    add("--seed", type=_values.seed, help="default: a random one, which is printed")
    add = parser.add_argument_group("output").add_argument
    pace = _values.number(0, 3600)
    add("--pace", type=pace, default=0.0, metavar="SECONDS", help="least time to fill in on a terminal (default: 0)")
    add("--quiet", action="store_true", help="print the replies alone")
    _model_flags.add_arguments(parser, required=True)
    _sampling.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    if sys.stdin is None:
        raise ValueError("standard input is closed, and chat reads its messages there")
    model = _model_flags.load(args)
    options = _sampling.generate_options(args, model)
    _check_start(model, args, options)
    _sampling.warn_if_inexact(args)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    chat = _Chat(model, args, options)
    chat.converse()
    return 2 if chat.had_error and not sys.stdin.isatty() else 0


def _check_start(model: TextModel, args: argparse.Namespace, options: dict[str, Any]) -> None:
    """Refuse what would fail for every message, before one is typed."""
    x = model.chat_prompt(Conversation(args.system).messages("?"), args.length)
    if args.system is not None:
        other = model.chat_prompt(Conversation("x" if not args.system.strip() else "").messages("?"), args.length)
        if torch.equal(x, other):
            raise ValueError(f"the chat template of {model.name} ignores a system message: leave out --system")
    model.generate(x[x != model.mask_id], **options)  # With no mask, it checks the options and calls no model.


class _Chat:
    def __init__(self, model: TextModel, args: argparse.Namespace, options: dict[str, Any]) -> None:
        self._model = model
        self._args = args
        self._options = options
        self._seed = secrets.randbelow(2**32) if args.seed is None else args.seed
        self._typed = sys.stdin.isatty()
        self._history = Conversation(args.system)
        self._summary = Summary()
        self._replies = 0
        self._unanswered: str | None = None
        self.had_error = False

    def converse(self) -> None:
        if self._typed:
            self._note(_HELP)
        for message in _keyboard.messages():
            command = message.strip() if self._typed else None  # From a pipe, every line is text.
            if command in _FORGETTING:
                _FORGETTING[command](self._history)
                self._note(f"(exchanges kept: {len(self._history)})")
            elif command == "/retry":
                self._retry()
            elif command == "/help":
                print(_HELP, file=sys.stderr)
            else:
                self._send(message)
        self._note(self._summary.line(self._model, self._args, self._seed))

    def _retry(self) -> None:
        if self._unanswered is not None:
            self._send(self._unanswered)
        elif self._history:
            self._send(self._history.last_question(), in_place_of_last=True)
        else:
            print("(there is no message to send again)", file=sys.stderr)

    def _send(self, message: str, *, in_place_of_last: bool = False) -> None:
        """Whatever goes wrong, the conversation stays as it was."""
        self._unanswered = None if in_place_of_last else message
        try:
            self._answer(message, in_place_of_last)
        except KeyboardInterrupt:
            if not self._typed:
                raise
            print("(stopped; /retry sends it again)", file=sys.stderr)
        except (ValueError, MemoryError, RuntimeError) as error:
            self.had_error = True
            hint = " (the conversation is kept; see /help)" if self._typed else ""
            print(f"mdm-kernels: error: {_one_line(error) or type(error).__name__}{hint}", file=sys.stderr)

    def _answer(self, message: str, in_place_of_last: bool) -> None:
        messages = self._history.messages(message, in_place_of_last=in_place_of_last)
        seed = torch.tensor([_sampling.sample_seed(self._seed, self._replies)], device=self._model.device)
        with _keyboard.no_echo(), Display(self._model, self._args, pace=self._args.pace) as display:
            reply = self._model.chat(messages, self._args.length, seed=seed, callback=display.callback, **self._options)
        ids = reply.generation.tokens[0].tolist()
        text = _token_flags.text_of(self._args, self._model, ids)
        self._history.add(message, text, in_place_of_last=in_place_of_last)
        self._unanswered = None
        self._replies += 1
        self._summary.add(reply.generation, display.working_seconds)
        # Control codes are spelled out for a pipe too, since a chat is often watched through tee.
        shown = "\n".join(screen_lines(text, sys.stdout)) if sys.stdout.isatty() else harmless(text)
        print(shown, end="\n\n", flush=True)
        if not reply.stopped:
            self._note(f"(cut off after {len(ids)} tokens: raise --length, or shorten the history)")

    def _note(self, text: str) -> None:
        if not self._args.quiet:
            print(text, file=sys.stderr)
