"""A model by its name or folder. All but the weights loads first, so that bad input fails early."""

from __future__ import annotations

import importlib.util
import inspect
import os
import textwrap
from typing import Any

import torch

from flexattn_zoo.hf import checkpoint


class Pretrained:
    def __init__(self, name: str, trust_remote_code: bool) -> None:
        self.name, self.trusts = os.path.expanduser(name), trust_remote_code
        is_path = os.path.exists(self.name) or self.name.startswith((".", os.sep))
        if is_path and not os.path.isfile(os.path.join(self.name, "config.json")):
            raise ValueError(f"the model {name} is not a folder with a config.json")
        if importlib.util.find_spec("transformers") is None:
            raise ValueError("compare needs transformers: pip install 'flexattn-zoo[hf]'")
        import transformers

        config = self._load(transformers.AutoConfig, "config")
        is_encoder = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
        if config.is_encoder_decoder or (is_encoder and not getattr(config, "is_decoder", False)):
            raise ValueError(
                f"{name} is a {config.model_type} model, and perplexity needs a decoder-only one"
            )
        self.folder = os.path.dirname(transformers.utils.cached_file(self.name, "config.json"))
        self.has_variant = hasattr(config, checkpoint.KEY)
        self.config = config.get_text_config()
        if not hasattr(self.config, "num_attention_heads"):
            raise ValueError(f"{name} is a {config.model_type} model, which has no attention")
        self.longest: int | None = getattr(self.config, "max_position_embeddings", None)
        self.tokenizer = self._load(transformers.AutoTokenizer, "tokenizer")

    def _load(self, auto: Any, what: str, **options: Any) -> Any:
        try:
            return auto.from_pretrained(self.name, trust_remote_code=self.trusts, **options)
        except Exception as error:  # the hub, safetensors and tokenizers each have their own
            cause = textwrap.shorten(str(error), 300)
            if "trust_remote_code" in str(error) and not self.trusts:
                cause = "it needs code of its own; --trust-remote-code runs that, if you trust it"
            elif what == "config" and not os.path.isdir(self.name):
                cause = f"there is no such folder, and the hub says: {cause}"
            raise ValueError(f"cannot load the {what} of {self.name}: {cause}") from error

    def tokens(self, text: str) -> tuple[list[int], list[int]]:
        """The text's own, and the start token if the tokenizer adds one."""
        tokens = self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        if not tokens or max(tokens) >= self.config.vocab_size:
            raise ValueError(
                f"the tokenizer of {self.name} is missing, or is not that model's; save the right "
                "one beside it with tokenizer.save_pretrained"
            )
        first = self.tokenizer("a")["input_ids"][:1]
        return tokens, first if first == [self.tokenizer.bos_token_id] else []

    def model(self, dtype: torch.dtype, device: torch.device) -> Any:
        import transformers

        auto = transformers.AutoModelForCausalLM
        model, found = self._load(auto, "weights", dtype=dtype, output_loading_info=True)
        if missing := sorted(found["missing_keys"]):
            raise ValueError(f"{self.name} lacks weights such as {missing[0]}; give a trained LM")
        if "logits_to_keep" not in inspect.signature(model.forward).parameters:
            raise ValueError(f"{type(model).__name__} must take logits_to_keep, and does not")
        return model.to(device)
