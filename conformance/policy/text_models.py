"""A Hugging Face text model with the user's text, as one loss for each step."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from bitparity.conformance.policy.document import decoded
from bitparity.reference.base.counting import counted
from bitparity.reference.base.errors import InputError, SetupError, first_line

# Far more than the tokens of any run, and cheap to tokenise.
_MOST_BYTES = 1 << 20
_MASKED_EVERY = 7

SAMPLE_TEXT = (
    "The harbour was quiet before dawn. Two boats had come in overnight, and their crews were "
    "sorting the catch under a row of lamps: cod, haddock, and 14 crates of crab. By six o'clock "
    "the first buyers arrived from the city, 90 kilometres away. Prices had risen by 3.5% since "
    'March, which nobody could explain. "It was the same last year," said the harbour master, '
    "who kept every figure in a notebook. She wrote down the weights, added them twice, and found "
    "that the two totals differed in the last digit. Then the sun came up, and the gulls with it."
)


def text_from(given: str) -> str:
    """The text itself, or the start of the file that it names."""
    path = Path(os.path.expanduser(given))
    if os.path.exists(path) and not path.is_dir():
        try:
            with path.open("rb") as file:
                return decoded(file.read(_MOST_BYTES)).replace("\r\n", "\n")
        except OSError as error:
            raise InputError(
                f"text is {given!r}, which cannot be read: {error.strerror}."
            ) from None
    if len(given.split()) == 1 and ("/" in given or path.suffix in (".txt", ".md")):
        raise InputError(f"text is {given!r}, which is no file; give a file, or the text itself.")
    return given


@dataclass(frozen=True)
class TextModel:
    """`objective` says what its loss is."""

    module: torch.nn.Module
    tokenizer: Any
    objective: str

    @classmethod
    def load(cls, name: str, device: torch.device, dtype: torch.dtype | None) -> "TextModel":
        """From a folder or the hub. Code that comes with a model is never run."""
        try:
            import transformers
            from transformers.models.auto import modeling_auto
        except ImportError:
            raise SetupError(
                "inspect needs transformers; pip install 'bitparity[models]'."
            ) from None
        transformers.logging.disable_progress_bar()
        place, safely = os.path.expanduser(name), {"trust_remote_code": False}
        try:
            config = transformers.AutoConfig.from_pretrained(place, **safely)
            kind = (config.architectures or [""])[0]
            loader = getattr(transformers, kind, transformers.AutoModel)
            module = loader.from_pretrained(place, dtype=dtype or "auto", **safely)
            tokenizer = transformers.AutoTokenizer.from_pretrained(place, **safely)
        except Exception as error:
            raise InputError(
                f"model is {name!r}, which transformers cannot load with its tokenizer "
                f"({first_line(error)}); give a hub name or a folder of a text model. For any "
                "other, use policy.applied."
            ) from None
        heads = {
            "the next token": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
            "copying the text": modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
            "masked tokens": modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
        }
        objective = next((what for what, kinds in heads.items() if kind in kinds.values()), "")
        return cls(module.to(device).eval(), tokenizer, objective or "the output's mean square")

    def sequences(self, text: str, length: int) -> list[torch.Tensor]:
        """The text in runs of at most `length` tokens, each with the tokenizer's special ones."""
        config: Any = self.module.config
        # A model without a limit has none of this, or -1.
        limit = getattr(config, "max_position_embeddings", None) or 0
        if length > limit > 0:
            raise InputError(f"length is {length}, but the model takes at most {limit} tokens.")
        encoded = self.tokenizer(text, return_special_tokens_mask=True, verbose=False)
        ids = encoded.input_ids
        own = [place for place, added in enumerate(encoded.special_tokens_mask) if not added]
        if len(own) < 2:
            raise InputError(
                f"text gives {counted(len(own), 'token')}; give a sentence or more, and check that "
                "the model's folder holds its tokenizer."
            )
        before, tokens, after = ids[: own[0]], ids[own[0] : own[-1] + 1], ids[own[-1] + 1 :]
        room = max(length - len(before) - len(after), 1)
        runs = (before + tokens[at : at + room] + after for at in range(0, len(tokens), room))
        device = next(self.module.parameters()).device
        return [torch.tensor([run], device=device) for run in runs if len(run) > 1]

    def loss(self, ids: torch.Tensor) -> torch.Tensor:
        arguments = {"input_ids": ids, "labels": ids}
        if self.objective == "masked tokens":
            hidden = torch.arange(ids.shape[1], device=ids.device) % _MASKED_EVERY == 1
            arguments["input_ids"] = ids.masked_fill(hidden, self.tokenizer.mask_token_id)
            arguments["labels"] = ids.masked_fill(~hidden, -100)
        elif self.objective == "the output's mean square":
            del arguments["labels"]
            if getattr(self.module.config, "is_encoder_decoder", False):
                arguments["decoder_input_ids"] = ids
        first: torch.Tensor = self.module(**arguments)[0]
        return first if "labels" in arguments else first.float().square().mean()

    def plain_loss(self, ids: torch.Tensor) -> float:
        """Before anything is applied to it, so that an error is the model's own."""
        try:
            with torch.no_grad():
                return self.loss(ids).item()
        except Exception as error:
            raise InputError(
                f"{type(self.module).__name__} fails on {ids.numel()} tokens of text alone "
                f"({first_line(error)}); try a shorter --length. For a model that needs other "
                "inputs, use policy.applied."
            ) from None
