"""Training an MDM on a text, in a folder from which it can resume."""

import contextlib
import hashlib
import math
from pathlib import Path
from typing import Any

import torch

from mdm_kernels import _files
from mdm_kernels.models import MDM, MDMConfig, _codecs, _mdm, _pieces, _saving, _training_state
from mdm_kernels.models._checkpoint import CONFIG, PIECES, TOKENIZER, WEIGHTS, Source, as_damage, read_json
from mdm_kernels.models._config import MODEL_TYPES, config_from_json, config_to_json
from mdm_kernels.models._corpus import Corpus, split_text
from mdm_kernels.models._training_state import STATE, Record, Settings, flag, inherited

REPORT = "training.json"
SAVE_DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}
_OUTPUTS = (CONFIG, WEIGHTS, PIECES, TOKENIZER, REPORT)
_WARMUP_FRACTION = 0.02
_VALIDATION_WINDOWS = 2048


class Training:
    """One run. A step's randomness depends on the seed and its number alone, so resuming changes nothing."""

    def __init__(self, text: str, folder: Path, given: dict[str, Any], device: torch.device) -> None:
        """`given` are the `Settings` that the user chose."""
        earlier = _earlier_run(folder)
        init_from = given.get("init_from")
        digest = hashlib.sha256(text.encode()).hexdigest()
        config, codec = None, None
        if earlier:
            _check_same_run(folder, earlier, {"init_from": init_from}, digest)  # The shape follows from it.
            config, codec = _stored_start(folder / STATE, earlier)
        elif init_from:
            config, codec = _start_from(init_from)
        self.folder = folder
        self.settings = settings = inherited(given, config) if config else Settings(**given)
        self._device = device
        settings.config(settings.vocab_size)  # Refuse a bad shape before any slow work.
        if earlier:
            _check_same_run(folder, earlier, vars(settings), digest)
        training, validation = split_text(text, settings.validation_fraction)
        self._codec = codec = codec or _codecs.of_pieces(_pieces.learn(training, settings.vocab_size - 1))
        pieces, content = ([], codec.stored) if isinstance(codec.stored, str) else (codec.stored, None)
        origin = {"config": config_to_json(config), "tokenizer": content} if config else None
        self.record = earlier or Record(vars(settings), digest, pieces, origin=origin)
        mask_id = config.vocab_size - 1 if config else len(codec.tokenizer)
        self.corpus = Corpus(training, validation, codec, mask_id, settings.length, settings.align_lines)
        torch.manual_seed(self._seed("weights"))
        self.model = MDM(settings.config(mask_id + 1))
        if init_from and not earlier:
            self.model.load_state_dict(MDM.from_pretrained(init_from).state_dict())
        else:  # Start at the unigram baseline.
            self.model.backbone.output_layer.linear.bias.data[:-1] = self.corpus.unigram_logprobs
        self._optimizers = _optimizers(self.model.to(device), settings)
        if earlier:
            _training_state.restore(folder / STATE, earlier.step, self.model, self._optimizers)
            self._check_checkpoint_is_ours()
        else:  # An unwritable folder or a full disk shows now, before any work is done.
            self._save_state()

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
            self._save_state()
        with _saving.replacing_checkpoint(self.folder, mdm_alone=True) as staging:
            _mdm.write(self.model, staging, dtype)
            self._codec.save(staging)
        report = {
            "version": 1,
            **history[-1],
            "unigram_baseline": self.corpus.unigram_nats,
            "training_tokens": len(self.corpus.tokens),
            "validation_tokens": int((self.corpus.validation >= 0).sum()),
            "text_sha256": self.record.text_sha256,
            "settings": self.record.settings,
            "history": history,
        }
        _files.write_json(self.folder / REPORT, report)
        return history[-1]["validation_bound"]

    def _save_state(self) -> None:
        _training_state.save(self.folder / STATE, self.record, self.model, self._optimizers)

    def _check_checkpoint_is_ours(self) -> None:
        """The next save replaces the checkpoint in the folder, and someone may have saved another there since."""
        config, report = self.folder / CONFIG, self.folder / REPORT
        if not config.exists():
            return
        is_reported = report.exists() and read_json(report).get("step") == self.record.step
        if not is_reported and config.stat().st_mtime <= (self.folder / STATE).stat().st_mtime:
            return  # A kill came after the state was written, so the checkpoint is still that of the save before.
        with contextlib.suppress(ValueError, FileNotFoundError):  # It is no MDM.
            saved = MDM.from_pretrained(self.folder)
            pairs = list(zip(saved.parameters(), self.model.parameters(), strict=True))
            for dtype in SAVE_DTYPES.values():
                is_copy = all(torch.equal(copy, own.to("cpu", dtype).float()) for copy, own in pairs)
                if is_copy and saved.config == self.model.config:
                    return
        raise FileExistsError(
            f"{self.folder} holds a model that this run did not save: move it elsewhere, or choose another --out"
        )

    def _seed(self, purpose: str) -> int:
        return int.from_bytes(hashlib.sha256(f"{self.settings.seed} {purpose}".encode()).digest()[:7], "little")


def _earlier_run(folder: Path) -> Record | None:
    """The record of the run in `folder`, or None if it is free. Any other checkpoint there is refused."""
    record = _training_state.read_record(folder / STATE) if (folder / STATE).exists() else None
    if record is None or record.step == 0:  # A run that never reached a save has nothing to lose.
        if taken := [name for name in _OUTPUTS if (folder / name).exists()]:
            raise FileExistsError(f"{folder} already holds {taken[0]} and no run to resume: choose another --out")
        return None
    return record


def _start_from(name: str) -> tuple[MDMConfig, _codecs.Codec]:
    """The shape and the tokenizer of a checkpoint. Its weights are not fetched yet."""
    source = Source.locate(name)
    kind = source.config.get("model_type")
    if kind not in MODEL_TYPES:
        raise ValueError(f"--init-from takes an MDM, in MDLM's or BD3-LM's format, and {name} has model_type {kind!r}")
    config = config_from_json(Path(name, CONFIG), source.config)
    codec = _codecs.for_mdm(source, config.vocab_size)
    if codec.stored is None:
        raise ValueError(
            f"{name} has no tokenizer, so --init-from cannot turn text into its ids: "
            f"put its {PIECES} or {TOKENIZER} in the folder"
        )
    return config, codec


def _stored_start(path: Path, record: Record) -> tuple[MDMConfig | None, _codecs.Codec]:
    """The same from a record, so that resuming needs neither that checkpoint nor the network."""
    with as_damage(path):
        if record.origin is None:
            return None, _codecs.of_pieces(record.pieces)
        config = config_from_json("its starting checkpoint", dict(record.origin.get("config", {})))
        if content := record.origin.get("tokenizer"):
            return config, _codecs.of_tokenizer_file(content, config.vocab_size)
        return config, _codecs.of_pieces(record.pieces, config.vocab_size)


def _check_same_run(folder: Path, record: Record, settings: dict[str, Any], digest: str) -> None:
    changes = [] if record.text_sha256 == digest else ["the text differs"]
    for name, value in settings.items():
        if record.settings.get(name) != value:
            was, now = ("not given" if one is None else one for one in (record.settings.get(name), value))
            changes.append(f"{flag(name)} was {was} and is now {now}")
    if changes:
        raise FileExistsError(
            f"{folder} holds another run ({'; '.join(changes)}): repeat its command to resume it, "
            "or choose another --out"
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
