"""Training an MDM on a text, in a folder from which it can resume."""

import dataclasses
import hashlib
import math
from collections.abc import Collection
from pathlib import Path

import torch

from mdm_kernels import _files
from mdm_kernels.models import _checkpoint, _memory, _training_state
from mdm_kernels.models._config import MDMConfig
from mdm_kernels.models._corpus import Corpus, split_text
from mdm_kernels.models._mdm import MDM
from mdm_kernels.models._origin import Origin
from mdm_kernels.models._pieces import BYTES, Pieces
from mdm_kernels.models._settings import LATER_SETTINGS, Settings, flag
from mdm_kernels.models._training_state import STATE, Record

REPORT = "training.json"
_OUTPUTS = (_checkpoint.CONFIG, _checkpoint.WEIGHTS, _checkpoint.PIECES, _checkpoint.TOKENIZER, REPORT)
_WARMUP_FRACTION = 0.02
_VALIDATION_WINDOWS = 2048


class Training:
    """One run. A step's randomness depends on the seed and its number alone, so resuming changes nothing."""

    def __init__(
        self, text: str, folder: Path, settings: Settings, device: torch.device, given: Collection[str] = ()
    ) -> None:
        """`given` names the settings that the user chose. With `init_from`, the checkpoint's shape fills the others."""
        earlier = _earlier_run(folder)
        origin = _origin(folder, settings.init_from, earlier)
        if origin:
            settings = settings.inheriting(origin.config, given)
        self.folder = folder
        self.settings = settings
        self._device = device
        # Refuse a bad shape or size before any slow work, with the smallest vocabulary that there can be.
        smallest = origin.config.vocab_size if origin else BYTES + 1
        _memory.check_training(settings.config(smallest), settings.batch_size, settings.bf16, device)
        digest = hashlib.sha256(text.encode()).hexdigest()
        if earlier:
            _check_same_run(folder, earlier, settings, digest)
        training, validation = split_text(text, settings.validation_fraction)
        if origin:
            self.tokenizer = origin.tokenizer
        elif earlier:
            self.tokenizer = Pieces.from_stored(folder / STATE, earlier.pieces)
        else:
            self.tokenizer = Pieces.learn(training, settings.vocab_size - 1)
        config = settings.config(len(self.tokenizer) + 1)
        _memory.check_training(config, settings.batch_size, settings.bf16, device)
        self.record = earlier or Record(
            settings=settings.to_stored(),
            text_sha256=digest,
            pieces=self.tokenizer.pieces if isinstance(self.tokenizer, Pieces) else [],
            origin=origin.to_stored() if origin else None,
        )
        self.corpus = Corpus(training, validation, self.tokenizer, settings.length, settings.align_lines)
        self.model = self._first_model(config, None if earlier else settings.init_from)
        self._optimizers = _optimizers(self.model.to(device), settings)
        if earlier:
            _training_state.restore(folder / STATE, earlier.step, self.model, self._optimizers)
            for name in (STATE, *_OUTPUTS):  # What a kill in the middle of a save left behind.
                for leftover in folder.glob(f".{Path(name).stem}.*.partial{Path(name).suffix}"):
                    leftover.unlink()
        else:  # An unwritable folder or a full disk shows now, before any work is done.
            _training_state.save(folder / STATE, self.record, self.model, self._optimizers)

    def step(self) -> float:
        """Take the next step and return its loss."""
        settings, step = self.settings, self.record.step
        torch.manual_seed(self._seed(f"dropout {step}"))
        generator = torch.Generator().manual_seed(self._seed(f"batch {step}"))
        x = self.corpus.batch(settings.batch_size, generator).to(self._device)
        self.model.train().zero_grad()
        with torch.autocast(self._device.type, torch.bfloat16, enabled=settings.bf16):
            loss = self.model.loss(x, kind=settings.loss, max_weight=settings.max_weight, generator=generator).mean()
        loss.backward()
        if not torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0).isfinite():
            raise ValueError(f"training diverged at step {step + 1}: train anew with a lower --learning-rate")
        warmup = math.ceil(_WARMUP_FRACTION * settings.steps)
        rate = settings.learning_rate * min(
            (step + 1) / warmup, (settings.steps - step) / max(settings.steps - warmup, 1)
        )
        for optimizer in self._optimizers:
            for group in optimizer.param_groups:
                group["lr"] = rate * group["rate_factor"]
            optimizer.step()
        self.record.step += 1
        return float(loss.detach())

    @torch.no_grad()
    def validation_bound(self) -> float:
        """The time-free bound in nats per held-out token, in float32 and with the same masks every time."""
        windows = self.corpus.validation
        final = self.record.step == self.settings.steps
        count = min(_VALIDATION_WINDOWS, len(windows) * (8 if final else 1))
        # A small held-out text is masked several times over for the final figure; a large one is thinned evenly.
        windows = windows.repeat(max(1, count // len(windows)), 1)
        windows = windows[:: math.ceil(len(windows) / _VALIDATION_WINDOWS)]
        generator = torch.Generator().manual_seed(self._seed("validation"))
        self.model.eval()
        nats = sum(
            float((self.model.loss(x, generator=generator) * (x >= 0).sum(1)).sum())
            for x in windows.to(self._device).split(self.settings.batch_size)
        )
        return nats / int((windows >= 0).sum())

    def save(self, dtype: torch.dtype) -> float:
        """Validate, write the state and then the checkpoint, and return the bound."""
        history = self.record.history
        if not history or history[-1]["step"] != self.record.step:
            bound = self.validation_bound()
            if not math.isfinite(bound):
                raise ValueError(
                    f"training diverged by step {self.record.step}: train anew with a lower --learning-rate"
                )
            history.append({"step": self.record.step, "validation_bound": bound})
            _training_state.save(self.folder / STATE, self.record, self.model, self._optimizers)
        tokenizer_file = _checkpoint.PIECES if isinstance(self.tokenizer, Pieces) else _checkpoint.TOKENIZER
        self.tokenizer.write(self.folder / tokenizer_file)
        self.model.save_pretrained(self.folder, dtype=dtype)
        report = {
            "version": 1,
            **history[-1],
            "unigram_baseline": self.corpus.unigram_nats(),
            "training_tokens": len(self.corpus.tokens),
            "validation_tokens": int((self.corpus.validation >= 0).sum()),
            "text_sha256": self.record.text_sha256,
            "settings": self.record.settings,
            "history": history,
        }
        _files.write_json(self.folder / REPORT, report)
        return history[-1]["validation_bound"]

    def _first_model(self, config: MDMConfig, init_from: str | None) -> MDM:
        torch.manual_seed(self._seed("weights"))
        model = MDM(config)
        if init_from is not None:
            model.load_state_dict(MDM.from_pretrained(init_from).state_dict())
        else:
            with torch.no_grad():  # Start at the unigram baseline.
                model.backbone.output_layer.linear.bias[:-1] = self.corpus.unigram_logprobs
        return model

    def _seed(self, purpose: str) -> int:
        return int.from_bytes(hashlib.sha256(f"{self.settings.seed} {purpose}".encode()).digest()[:7], "little")


def _earlier_run(folder: Path) -> Record | None:
    """The record of the run in `folder`, or None if it is free. Any other checkpoint there is refused."""
    record = _training_state.read_record(folder / STATE) if (folder / STATE).exists() else None
    if record is None or record.step == 0:  # A run that never reached a save has nothing to lose.
        if taken := [name for name in _OUTPUTS if (folder / name).exists()]:
            raise FileExistsError(f"{folder} already holds {taken[0]} and no run to resume: choose another --out")
        return None
    if {*record.settings, *LATER_SETTINGS} != {field.name for field in dataclasses.fields(Settings)}:
        raise _checkpoint.damaged(folder / STATE, "its settings are not those of `train`")
    if ("init_from" in record.settings) != (record.origin is not None):
        raise _checkpoint.damaged(folder / STATE, "its record of the checkpoint that it started from is incomplete")
    return record


def _origin(folder: Path, init_from: str | None, earlier: Record | None) -> Origin | None:
    if earlier is None:
        return None if init_from is None else Origin.read(init_from)
    if earlier.settings.get("init_from") != init_from:  # Said alone, since the shape follows from it.
        raise _another_run(folder, [_change("init_from", earlier.settings.get("init_from"), init_from)])
    return None if earlier.origin is None else Origin.from_stored(folder / STATE, earlier.origin, earlier.pieces)


def _check_same_run(folder: Path, record: Record, settings: Settings, digest: str) -> None:
    changes = [
        _change(name, record.settings.get(name), value)
        for name, value in dataclasses.asdict(settings).items()
        if record.settings.get(name) != value
    ]
    if record.text_sha256 != digest:
        changes.insert(0, "the text differs")
    if changes:
        raise _another_run(folder, changes)


def _change(setting: str, old: object, new: object) -> str:
    was, now = ("not given" if value is None else value for value in (old, new))
    return f"{flag(setting)} was {was} and is now {now}"


def _another_run(folder: Path, changes: list[str]) -> FileExistsError:
    return FileExistsError(
        f"{folder} holds another run ({'; '.join(changes)}): repeat its command to resume it, or choose another --out"
    )


def _optimizers(model: MDM, settings: Settings) -> list[torch.optim.Optimizer]:
    roles: dict[str, list[torch.nn.Parameter]] = {"embedding": [], "conditioning": [], "matrix": [], "other": []}
    for name, parameter in model.named_parameters():
        if "vocab_embed" in name:
            roles["embedding"].append(parameter)
        elif "sigma_map" in name or "adaLN_modulation.weight" in name:
            roles["conditioning"].append(parameter)
        else:
            roles["matrix" if "blocks" in name and parameter.ndim == 2 else "other"].append(parameter)
    # Embeddings start at unit scale, far above the other weights. The condition moves every row at once.
    groups = [
        {"params": roles[role], "rate_factor": factor, "weight_decay": 0.0}
        for role, factor in (("embedding", 15.0), ("conditioning", 0.1), ("other", 1.0))
    ]
    matrices = {"params": roles["matrix"], "rate_factor": 1.0, "weight_decay": settings.weight_decay}
    if settings.optimizer == "adamw":
        return [torch.optim.AdamW([*groups, matrices], betas=(0.9, 0.98), fused=True)]
    if not hasattr(torch.optim, "Muon"):
        raise ValueError("--optimizer muon needs torch 2.9 or later: upgrade, or pass --optimizer adamw")
    return [
        torch.optim.AdamW(groups, betas=(0.9, 0.98), fused=True),
        torch.optim.Muon([matrices], adjust_lr_fn="match_rms_adamw"),
    ]
