import torch
from torch.nn.attention.flex_attention import create_block_mask


def _dense(counts, indices, width):
    listed = torch.arange(indices.shape[-1]) < counts[..., None]
    found = torch.zeros(*counts.shape, width + 1, dtype=torch.int64)
    return found.scatter_add(-1, torch.where(listed, indices.long(), width), listed.long())[
        ..., :-1
    ]


def tables(block_mask):
    """Each tile's kind, 1 for partial and 2 for full, from the tables of both directions."""
    m, (rows, columns) = block_mask, (-(-n // 128) for n in block_mask.seq_lengths)
    by_query = _dense(m.kv_num_blocks, m.kv_indices, columns)
    by_query += 2 * _dense(m.full_kv_num_blocks, m.full_kv_indices, columns)
    by_key = _dense(m.q_num_blocks, m.q_indices, rows)
    by_key += 2 * _dense(m.full_q_num_blocks, m.full_q_indices, rows)
    return torch.stack([by_query, by_key.mT])


def assert_same_tiles(plan, mask_mod, batch=1, heads=1):
    want = tables(create_block_mask(mask_mod, batch, heads, plan.q_len, plan.kv_len, device="cpu"))
    assert torch.equal(tables(plan.block_mask).expand_as(want), want)
