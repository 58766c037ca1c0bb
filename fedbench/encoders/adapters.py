"""LoRA (Hu et al. 2022) in an encoder's last blocks, through `peft`, under a linear output layer."""

import copy
from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor, nn

from fedbench.encoders import files
from fedbench.encoders.blocks import EarlyBlocks
from fedbench.utils.errors import FedbenchError

ADAPTER, HEAD = "adapter", "head.safetensors"
# What transformers' models call the projections to queries and values, alone or fused with the keys'.
_PROJECTIONS = {"q_proj", "v_proj", "query", "value", "q", "v", "q_lin", "v_lin", "qkv", "Wqkv", "query_key_value"}


class AdaptedEncoder(nn.Module):
    """A network that reads the outputs of `EarlyBlocks`.

    The adapters are in the projections to queries and values, at twice B·A.
    """

    def __init__(self, early: EarlyBlocks, rank: int, outputs: int) -> None:
        super().__init__()
        peft, encoder, self.encoder = files.library("peft"), early.encoder, copy.deepcopy(early.rest)
        linear = (name for name, layer in self.encoder.model.named_modules() if isinstance(layer, nn.Linear))
        if not (targets := [name for name in linear if name.rpartition(".")[2] in _PROJECTIONS]):
            raise FedbenchError(
                f"No projections to queries and values were found in {encoder.name}. Take --model head."
            )
        config = peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=targets)
        self.encoder.model = peft.get_peft_model(self.encoder.model, config)
        config.base_model_name_or_path, config.revision = encoder.name, encoder.revision
        self.head = nn.Linear(encoder.outputs, outputs)
        # Random weights would give large logits, and a short fine-tuning would be spent on undoing them.
        nn.init.zeros_(self.head.weight)
        nn.init.zeros_(self.head.bias)

    def forward(self, rows: Tensor) -> Tensor:
        return self.head(self.encoder(rows))


def export(module: nn.Module, folder: Path) -> None:
    """Write a network's adapters as `peft` saves them, and all else that was trained as a `state_dict`."""
    folder.mkdir(parents=True, exist_ok=True)
    adapted = next((one for one in module.modules() if hasattr(one, "peft_config")), None)
    if adapted is not None:
        # Otherwise peft asks the hub whether the vocabulary has grown.
        adapted.save_pretrained(folder / ADAPTER, save_embedding_layers=False)  # type: ignore[operator]
        (folder / ADAPTER / "README.md").unlink(missing_ok=True)
    head = module.head if isinstance(module, AdaptedEncoder) else module
    saved = set() if adapted is None else set(map(id, adapted.state_dict(keep_vars=True).values()))
    rest = {name: one for name, one in head.state_dict(keep_vars=True).items() if id(one) not in saved}
    if rest:
        save_file({name: one.detach().contiguous().clone() for name, one in rest.items()}, folder / HEAD)
