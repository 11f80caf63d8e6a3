"""Tiny, randomly initialised models of architectures that people publish."""

import pytest
import torch

from tests.frontend.harness import assert_evaluates_like_eager

transformers = pytest.importorskip("transformers")

ENCODER = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
TEXT = (torch.tensor([[5, 1, 9, 3, 0, 0]]), torch.tensor([[1, 1, 1, 1, 0, 0]]))
ARCHITECTURES = {
    "DistilBertModel": ({**ENCODER, "hidden_dim": 8, "vocab_size": 10}, TEXT),
    "T5EncoderModel": ({**ENCODER, "d_kv": 8, "d_ff": 8, "vocab_size": 10}, TEXT),
    "ViTModel": ({**ENCODER, "image_size": 8, "patch_size": 4}, (torch.randn(1, 3, 8, 8),)),
    "Wav2Vec2Model": ({**ENCODER, "conv_dim": [4] * 7}, (torch.randn(1, 2000),)),
}


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_an_architecture_matches_eager(name):
    torch.manual_seed(0)
    (options, call), kind = ARCHITECTURES[name], getattr(transformers, name)
    module = kind(kind.config_class(**options)).eval()
    program = assert_evaluates_like_eager(module, [call], atol=1e-4)
    results = program.methods[0].signature.results
    assert results.keys[0] == "last_hidden_state"
    assert results.rebuild([torch.ones(1)] * len(results.keys)).last_hidden_state == 1
