"""Every mask generator of attention-gym, unchanged, gets create_block_mask's tiles."""

import inspect

import pytest
import torch

import flexattn_zoo as fz
from tests.planning.oracle import assert_same_tiles

gym = pytest.importorskip("attn_gym.masks")

N = 1024
OFFSETS = torch.tensor([0, 300, 310, 700, N])
VIDEO = {"prompt_length": 64, "num_frames": 4, "token_per_frame": 240}
CHOSEN = torch.randint(16, (1, 1, 16, 2), generator=torch.Generator().manual_seed(0))
SIZES = torch.tensor([64, 64, 20, 64] * 4)
ARGUMENTS = {
    "batchify_mask_mod": (gym.causal_mask, 384),
    "generate_block_diffusion_mask": (N // 2, 32),
    "generate_dilated_sliding_window": (300, 3),
    "generate_doc_mask_mod": (gym.generate_sliding_window(300), OFFSETS),
    "generate_packed_causal_doc_mask_mod": (OFFSETS,),
    "generate_vision_cross_attention_mask_mod": (torch.tensor([[0, 500], [300, 900]]), N // 2),
    "generate_global_sliding_window": (200, torch.arange(N) == 600),
    "generate_jetspec_training_mask_mod": (256, 16),
    "generate_jetspec_tree_causal_mask_mod": (N - 160, torch.ones(160, 160).tril().bool()),
    "generate_natten": (32, 32, 9, 9),
    "generate_tiled_natten": (32, 32, 9, 9, 8, 16),
    "generate_morton_natten": (32, 32, 9, 9),
    "generate_prefix_lm_mask": (300,),
    "generate_shared_prefix_mask_mod": (OFFSETS, torch.tensor([0, 0, 0, 3])),
    "generate_sliding_window": (300,),
    "generate_sta_mask_mod_2d": ((32, 32), (24, 16), (8, 16)),
    "generate_sta_mask_mod_3d": ((4, 16, 16), (2, 8, 8), (2, 8, 8)),
    "generate_spatial_head_mask_mod": VIDEO.values(),
    "generate_temporal_head_mask_mod": VIDEO.values(),
    "generate_vsa_mask_mod": (CHOSEN, 64, SIZES),
    "generate_vsa_padding_mask_mod": (SIZES, 64),
}
GENERATORS = {
    name: function
    for _, module in inspect.getmembers(gym, inspect.ismodule)
    for name, function in vars(module).items()
    if name in ARGUMENTS or (name.startswith("generate_") and name != "generate_random_lengths")
}


@pytest.mark.parametrize("name", sorted(GENERATORS))
def test_generator(name):
    if name not in ARGUMENTS:
        pytest.skip("newer than this test; give it arguments")
    mask_mod = GENERATORS[name](*ARGUMENTS[name])
    q_len = 160 if "tree" in name else N
    assert_same_tiles(fz.plan(fz.from_flex(mask_mod), q_len, N, q_offset=0), mask_mod)
