"""The three things that every loop does in a call: ask the model, write tokens, and count the call."""

from collections.abc import Callable

from torch import Tensor

from mdm_kernels._core import rules, sources
from mdm_kernels._core.drawer import Drawer
from mdm_kernels._core.kernels import Backend, Request, Rule, Scores, Selected, Window
from mdm_kernels._core.law import check_mask_id
from mdm_kernels._core.options import Settings, settings_on_host
from mdm_kernels._core.rng import RngKeys
from mdm_kernels._core.sources import Source
from mdm_kernels._decode.caller import Call, ModelCaller
from mdm_kernels._decode.state import State


class Decoder:
    """Options are fitted to the vocabulary at the first call, and not again."""

    drawer: Drawer
    """It exists once the model has been asked."""

    def __init__(
        self,
        state: State,
        caller: ModelCaller,
        backend: Backend,
        settings: Settings,
        keys: Callable[[int], RngKeys],
        *,
        scores: Scores = Scores.NONE,
        after_call: Callable[[State], None] | None = None,
        any_mask_id: bool = False,
    ) -> None:
        """`keys` gives the keys of a call, by its number. `scores` is what the state's log-probabilities describe."""
        self.state = state
        self.caller = caller
        self.settings = settings_on_host(settings) if backend.runs_on_host else settings
        self.keys = keys
        self.scores = scores
        self._recorded = rules.simplest(scores, settings.law)
        self._backend = backend
        self._after_call = after_call
        self._any_mask_id = any_mask_id
        self._vocabulary = 0
        self._rules: tuple[Rule, Rule] | None = None  # The latest, as given and as fitted.

    def ask(self, call: Call) -> Source:
        source = self.caller(self.state.tokens, call)
        logits = sources.stored(source).values
        if logits.shape[2] != self._vocabulary:
            self._fit_to(logits)
        if self.settings.bias is None:
            return source
        return sources.followed_by(source, sources.biased(self.settings.bias, self._vocabulary))

    def _fit_to(self, logits: Tensor) -> None:
        self._vocabulary = logits.shape[2]
        self._rules = None
        if not self._any_mask_id:
            check_mask_id(self.state.mask_id, self._vocabulary)
        # `ask` adds the bias, so that it comes before any arithmetic of a sampler's.
        self.drawer = Drawer(self._backend, self.settings._replace(bias=None), logits, self.state.mask_id)

    def reveal(self, source: Source, keys: RngKeys) -> None:
        """Draw and write every entry that is not skipped."""
        self.drawer.draw(source, keys, Request(self._recorded, self.state.canvas()), self.state.name)

    def select(self, source: Source, rule: Rule, window: Window) -> Selected:
        """Draw the entries that are masked, and write the best."""
        if self._rules is None or self._rules[0] is not rule:
            self._rules = (rule, rules.fitted_rule(rule, self.drawer.law, self._vocabulary))
        state = self.state
        request = Request(self._recorded, state.canvas())
        return self.drawer.select(source, self.keys(state.calls), request, self._rules[1], window, state.name)

    def finish_call(self, revealed: int) -> None:
        self.state.calls += 1
        self.state.remaining -= revealed
        if self._after_call is not None:
            self._after_call(self.state)
