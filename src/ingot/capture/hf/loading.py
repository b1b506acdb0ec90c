"""Loads a model of `transformers` as the class that its weights were made for."""

import contextlib
import copy
import inspect
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from ingot.capture.hf.repository import Repository
from ingot.errors import FormatError, IngotError, UnsupportedError
from ingot.lower.diagnostics import first_line

REMEDY = "load it yourself, and give Ingot the module and example inputs, as in file.py:function"
_OWN_CODE = "has code of its own, which Ingot does not run"
_PRETRAINING = ("ForMaskedLM", "ForPreTraining", "ForMaskedImageModeling")
"""Suffixes of pretraining classes. For such a checkpoint, users want the bare encoder."""
_NOT_A_TASKS_HEAD = re.compile(
    r"cls\.|lm_head\.(?!weight)|(.*\.)?(pooler\.|position_ids$|num_batches_tracked$)"
)
_SPEECH = ("input_values", "input_features")


@dataclass(frozen=True)
class Loaded:
    repository: Repository
    module: Any
    is_causal: bool
    missing: dict[int, str]
    """The names of the weights that the checkpoint lacks, by address. Their values are random."""
    warnings: list[str]
    """Why this class may not be the one that the user wants. Each follows the source's name."""

    def scratch_copy(self) -> Any:
        """A copy to try inputs on, since a call may change a module for good, as BigBird's does."""
        return copy.deepcopy(self.module, {id(x): x for x in self.module.parameters()})


def load(source: str, *, keeps_decoder: bool = False) -> Loaded:
    """A model of speech is cut down to its encoder, unless the caller `keeps_decoder`."""
    repository = Repository.named(source)
    transformers = repository.transformers
    with reported(repository), _without_progress_bars(transformers):
        config = _config(repository)
        kind = _saved_class(repository, config)
        causal = transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        is_causal, warnings = type(config) in causal and causal[type(config)] is kind, list[str]()
        is_base = any(x.endswith(_PRETRAINING) for x in config.architectures or ())
        is_base |= is_causal and _pools_hidden_states(repository, warnings)
        # Reset `attn_implementation`, through which a config could name code on the hub.
        module, report = repository.load(
            transformers.AutoModel if is_base or kind is None else kind,
            dtype=torch.float32,
            attn_implementation=None,
            output_loading_info=True,
        )
    missing = {
        x.data_ptr(): key for key, x in module.state_dict().items() if key in report["missing_keys"]
    }
    if any(key.startswith("pooler.") for key in missing.values()):
        module.pooler = None
    if is_causal and [*missing.values()] == ["lm_head.weight"]:  # It was saved without its head.
        module, is_base = module.base_model, True
    if has_decoder(module) and module.main_input_name in _SPEECH and not keeps_decoder:
        module = module.get_encoder()
    unused = sorted(x for x in report["unexpected_keys"] if not _NOT_A_TASKS_HEAD.match(x))
    if not is_base and (unused or (kind is None and config.architectures)):
        lost = (
            f"weights such as {unused[0]}" if unused else f"any head of {config.architectures[0]}"
        )
        warnings.append(
            f"is compiled as {type(module).__name__}, which leaves out {lost}; "
            f"if you need that, {REMEDY}"
        )
    is_causal &= not is_base
    return Loaded(repository, module.eval(), is_causal, missing, warnings)


def has_decoder(module: Any) -> bool:
    return "decoder_input_ids" in inspect.signature(module.forward).parameters


def _config(repository: Repository) -> Any:
    if repository.is_folder and not repository.has_any("config.json"):
        raise FormatError(
            f"{repository.place} has no config.json; write the folder with save_pretrained"
        )
    config = repository.load(repository.transformers.AutoConfig)
    # The custom class may share its name with one in `transformers`, yet compute otherwise.
    if any(x.startswith("AutoModel") for x in getattr(config, "auto_map", None) or ()):
        raise _unsupported(repository, _OWN_CODE)
    if getattr(config, "quantization_config", None):
        reason = "has quantized weights; take the original, with --precision int8"
        raise _unsupported(repository, reason)
    if getattr(config, "text_config", None):
        name = next(iter(config.architectures or ()), config.model_type)
        raise _unsupported(repository, f"({name}) takes several kinds of input")
    return config


def _saved_class(repository: Repository, config: Any) -> Any:
    """The class that the config names; None if it names none that `transformers` has."""
    transformers = repository.transformers
    if config.model_type == "timm_wrapper" and not config.architectures:
        has_classes = repository.json("config.json").get("num_classes")
        return transformers.TimmWrapperForImageClassification if has_classes else None
    saved = next(iter(config.architectures or ()), "")
    kind = getattr(transformers, saved, None) if saved.isidentifier() else None
    is_model = isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)
    if not is_model and saved.endswith("ForCausalLM"):  # As in the old name LLaMAForCausalLM.
        return transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    return kind if is_model else None


def _pools_hidden_states(repository: Repository, warnings: list[str]) -> bool:
    """Whether it is an embedding model of `sentence-transformers`, whatever class it names."""
    try:
        modules = repository.json("modules.json") if repository.has_any("modules.json") else ()
    except Exception as error:  # The hub's client and its HTTP package share no base class.
        warnings.append(
            "is compiled as a language model, though it may be one for embeddings: the hub could "
            f"not be asked for its modules.json ({first_line(error)})"
        )
        return False
    return any(x["type"].endswith("Pooling") for x in modules)


def _unsupported(repository: Repository, reason: str) -> UnsupportedError:
    remedy = "" if ";" in reason else f"; {REMEDY}"
    return UnsupportedError(f"{repository.source} {reason}{remedy}")


@contextlib.contextmanager
def _without_progress_bars(transformers: Any) -> Iterator[None]:
    """Hides the bars of `transformers`, which would garble Ingot's progress line and fill logs."""
    logging = transformers.utils.logging
    was_enabled = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        if was_enabled:
            logging.enable_progress_bar()


@contextlib.contextmanager
def reported(repository: Repository, part: str = "", remedy: str = "") -> Iterator[None]:
    """Turns any failure to load the model, or a `part` of it, into a one-line error."""
    try:
        yield
    except IngotError:
        raise
    except Exception as error:  # The hub, the parsers and the models each raise their own types.
        if "trust_remote_code" in str(error):
            raise _unsupported(repository, _OWN_CODE) from None
        if isinstance(error, ImportError):
            remedy = "install that"
        elif not remedy and not repository.is_folder:
            remedy = (
                "it is no folder here, so check the name and the network, "
                "and for a private or gated model log in with `hf auth login`"
            )
        failure = f"cannot load {part}{repository.source} ({first_line(error).rstrip('.')})"
        raise FormatError("; ".join(filter(None, (failure, remedy)))) from None
