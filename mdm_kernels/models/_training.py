"""Training an MDM on a text, in a folder from which it can resume."""

import dataclasses
import hashlib
import math
from pathlib import Path
from typing import Literal

import torch

from mdm_kernels import _files
from mdm_kernels.models import _checkpoint, _memory, _training_state
from mdm_kernels.models._config import MDMConfig
from mdm_kernels.models._corpus import Corpus, split_text
from mdm_kernels.models._mdm import MDM
from mdm_kernels.models._pieces import BYTES, Pieces
from mdm_kernels.models._training_state import STATE, Record

REPORT = "training.json"
_OUTPUTS = (_checkpoint.CONFIG, _checkpoint.WEIGHTS, _checkpoint.PIECES, REPORT)
_WARMUP_FRACTION = 0.02
_VALIDATION_WINDOWS = 2048


@dataclasses.dataclass(frozen=True)
class Settings:
    """All that decides the result, apart from the text and the machine. The names are those of the flags."""

    steps: int
    batch_size: int
    length: int
    vocab_size: int
    hidden_dim: int
    cond_dim: int
    blocks: int
    heads: int
    dropout: float
    time_conditioning: bool
    loss: Literal["time_free", "continuous"]
    max_weight: float
    optimizer: Literal["muon", "adamw"]
    learning_rate: float
    weight_decay: float
    bf16: bool
    align_lines: bool
    validation_fraction: float
    seed: int

    def config(self, vocab_size: int) -> MDMConfig:
        shape = (self.hidden_dim, self.cond_dim, self.blocks, self.heads)
        return MDMConfig(vocab_size, self.length, *shape, self.dropout, self.time_conditioning)


class Training:
    """One run. A step's randomness depends on the seed and its number alone, so resuming changes nothing."""

    def __init__(self, text: str, folder: Path, settings: Settings, device: torch.device) -> None:
        self.folder, self.settings, self._device = folder, settings, device
        # Refuse a bad shape or size before any slow work, with the smallest vocabulary that there can be.
        _memory.check_training(settings.config(BYTES + 1), settings.batch_size, settings.bf16, device)
        digest = hashlib.sha256(text.encode()).hexdigest()
        earlier = _earlier_run(folder, settings, digest)
        training, validation = split_text(text, settings.validation_fraction)
        if earlier:
            self.pieces = Pieces.from_stored(folder / STATE, earlier.pieces)
        else:
            self.pieces = Pieces.learn(training, settings.vocab_size - 1)
        config = settings.config(len(self.pieces) + 1)
        _memory.check_training(config, settings.batch_size, settings.bf16, device)
        self.record = earlier or Record(dataclasses.asdict(settings), digest, self.pieces.pieces)
        self.corpus = Corpus(training, validation, self.pieces, settings.length, settings.align_lines)
        torch.manual_seed(self._seed("weights"))
        self.model = MDM(config)
        with torch.no_grad():  # Start at the unigram baseline.
            self.model.backbone.output_layer.linear.bias[:-1] = self.corpus.unigram_logprobs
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
        self.pieces.write(self.folder / _checkpoint.PIECES)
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

    def _seed(self, purpose: str) -> int:
        return int.from_bytes(hashlib.sha256(f"{self.settings.seed} {purpose}".encode()).digest()[:7], "little")


def _earlier_run(folder: Path, settings: Settings, digest: str) -> Record | None:
    """The record of this same run in `folder`, or None if it is free. Anything else there is refused."""
    record = _training_state.read_record(folder / STATE) if (folder / STATE).exists() else None
    if record is None or record.step == 0:  # A run that never reached a save has nothing to lose.
        if taken := [name for name in (*_OUTPUTS, _checkpoint.TOKENIZER) if (folder / name).exists()]:
            raise FileExistsError(f"{folder} already holds {taken[0]} and no run to resume: choose another --out")
        return None
    if record.settings.keys() != dataclasses.asdict(settings).keys():
        raise _checkpoint.damaged(folder / STATE, "its settings are not those of `train`")
    changes = [
        f"--{name.replace('_', '-')} was {record.settings.get(name)} and is now {value}"
        for name, value in dataclasses.asdict(settings).items()
        if record.settings.get(name) != value
    ]
    if record.text_sha256 != digest:
        changes.insert(0, "the text differs")
    if changes:
        raise FileExistsError(
            f"{folder} holds another run ({'; '.join(changes)}): "
            "repeat its command to resume it, or choose another --out"
        )
    return record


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
