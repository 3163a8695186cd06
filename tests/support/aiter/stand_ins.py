"""What AITER's assembly and HIP operations do, by its source and its tests, in plain PyTorch.

A call is first bound to the real signature, which is read from the source, and may set only the
arguments that its stand-in implements. This checks our side of the call, and nothing of theirs.
"""

import ast
import csv
import enum
import inspect
import re
from itertools import pairwise

import torch
import torch.nn.functional as F


def real_signature(file, name):
    """Its names and order, and which have defaults."""
    (node,) = (n for n in ast.parse(file.read_text()).body if getattr(n, "name", None) == name)
    names, parameter = [a.arg for a in node.args.args], inspect.Parameter
    defaults = [parameter.empty] * (len(names) - len(node.args.defaults)) + node.args.defaults
    kind = parameter.POSITIONAL_OR_KEYWORD
    return inspect.Signature(
        [parameter(n, kind, default=d) for n, d in zip(names, defaults, strict=True)]
    )


def data_file(source, path):
    """An installed copy keeps its headers and tables in a second package."""
    return next(f for root in ("", "aiter_meta") if (f := source.parent / root / path).exists())


def decode_head_counts(source, architecture):
    """Of the bf16 kernels that its dispatcher finds for one query a sequence, not persistent. It
    looks under a length of 0 for 32 and 128 heads, and otherwise of 1."""
    with data_file(source, f"hsa/{architecture}/mla/mla_asm.csv").open() as file:
        return {
            int(row["Gqa"])
            for row in csv.DictReader(file)
            if (row["qType"], row["kvType"], row["ps"], row["prefill"])
            == ("bf16", "bf16", "0", "0")
            and int(row["qSeqLen"]) == (row["Gqa"] not in ("32", "128"))
        }


def dense_int32(*tensors):
    return all(x.dtype == torch.int32 and x.is_contiguous() for x in tensors)


class StandIns:
    def __init__(self, architecture, source):
        self._architecture, self._source = architecture, source
        header = data_file(source, "csrc/include/aiter_enum.h").read_text()
        self.ActivationType, self.QuantType = (
            enum.Enum(
                name, re.findall(r"^\s+(\w+)", header.split(f"class {name}")[1].split("}")[0], re.M)
            )
            for name in ("ActivationType", "QuantType")
        )

    def behind_real_signature(self, file, name):
        signature = real_signature(self._source / file, name)
        return lambda *args, **kwargs: getattr(self, name)(
            **signature.bind(*args, **kwargs).arguments
        )

    def flash_attn_varlen_func(
        self, q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, softmax_scale,
        causal, return_lse,
    ):  # fmt: skip
        assert return_lse and dense_int32(cu_seqlens_q, cu_seqlens_k)
        assert q.dtype == k.dtype == v.dtype and q.element_size() == 2
        assert q.shape[2] == k.shape[2] and k.shape[:2] == v.shape[:2]
        assert (cu_seqlens_q[-1], cu_seqlens_k[-1]) == (len(q), len(k))
        assert cu_seqlens_q.diff().max() <= max_seqlen_q
        assert cu_seqlens_k.diff().max() <= max_seqlen_k
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1).float() for x in (k, v))
        outs, sums = [], []
        bounds = (pairwise(x.tolist()) for x in (cu_seqlens_q, cu_seqlens_k))
        for (a, b), (c, d) in zip(*bounds, strict=True):
            scores = torch.einsum("thd,shd->hts", q[a:b].float(), k[c:d]) * softmax_scale
            if causal:  # aligned at the bottom right
                later = torch.ones(b - a, d - c, dtype=torch.bool).triu(d - c - (b - a) + 1)
                scores.masked_fill_(later, -torch.inf)
            outs.append(torch.einsum("hts,shd->thd", scores.softmax(2), v[c:d]))
            sums.append(scores.logsumexp(2))
        return torch.cat(outs).to(q.dtype), torch.cat(sums, 1)

    def mla_decode_fwd(
        self, q, kv_buffer, o, qo_indptr, kv_indptr, kv_indices, kv_last_page_lens, max_seqlen_q,
        page_size, sm_scale, num_kv_splits, num_kv_splits_indptr,
    ):  # fmt: skip
        tokens, heads, _ = q.shape
        assert heads in decode_head_counts(self._source, self._architecture)
        assert q.dtype == kv_buffer.dtype == o.dtype == torch.bfloat16
        assert q.is_contiguous() and kv_buffer.is_contiguous() and o.is_contiguous()
        assert kv_buffer.shape[1:] == (page_size, 1, 576) and o.shape == (tokens, heads, 512)
        assert dense_int32(
            qo_indptr, kv_indptr, kv_indices, kv_last_page_lens, num_kv_splits_indptr
        )
        assert page_size == max_seqlen_q == 1 and kv_last_page_lens.tolist() == [1] * tokens
        assert qo_indptr.tolist() == list(range(tokens + 1)) and 1 <= num_kv_splits <= 16
        assert torch.equal(num_kv_splits_indptr, qo_indptr * num_kv_splits)
        for token, (first, end) in enumerate(pairwise(kv_indptr.tolist())):
            assert first < end
            keys = kv_buffer[kv_indices[first:end], 0, 0].float()
            o[token] = (q[token].float() @ keys.T * sm_scale).softmax(1) @ keys[:, :512]
        return None, None  # its partial sums, in a form that varies

    def top_k_per_row_prefill(
        self, logits, rowStarts, rowEnds, indices, values, numRows, stride0, stride1, k, stable
    ):
        assert stable and values is None and dense_int32(rowStarts, rowEnds, indices)
        assert logits.dtype == torch.float32 and logits.stride() == (stride0, stride1)
        assert stride1 == 1 and indices.shape == (numRows, k)
        indices.fill_(-1)
        for row, (first, end) in enumerate(zip(rowStarts, rowEnds, strict=True)):
            bits = logits[row, first:end].view(torch.int32)  # a radix selection
            ranks = torch.where(bits < 0, bits ^ 0x7FFFFFFF, bits)
            best = ranks.argsort(descending=True, stable=True)[:k].sort().values
            indices[row, : len(best)] = best + first

    def fused_moe(
        self, hidden_states, w1, w2, topk_weight, topk_ids, activation, quant_type, w1_scale=None,
        w2_scale=None,
    ):  # fmt: skip
        assert activation == self.ActivationType.Silu and hidden_states.element_size() == 2
        assert topk_weight.dtype == torch.float32 and dense_int32(topk_ids)
        assert w1.shape == (len(w2), 2 * w2.shape[2], w2.shape[1])
        w1, w2 = self._weights(w1, w1_scale, quant_type), self._weights(w2, w2_scale, quant_type)
        out = torch.zeros(hidden_states.shape)
        for expert in topk_ids.unique():
            tokens, choices = torch.where(topk_ids == expert)
            gate, up = (hidden_states[tokens].float() @ w1[expert].T).chunk(2, 1)
            out[tokens] += (F.silu(gate) * up) @ w2[expert].T * topk_weight[tokens, choices, None]
        return out.to(hidden_states.dtype)

    def _weights(self, shuffled, scales, quant_type):
        """Undoes AITER's own shuffle, by seeing where it sends each byte of the places' numbers."""
        from aiter.ops.shuffle import shuffle_weight

        assert shuffled.is_shuffled and shuffled.is_contiguous()
        count, rows, columns = shuffled.shape
        narrow = torch.uint8 if shuffled.element_size() == 1 else torch.int16
        places = torch.arange(rows * columns).view(rows, columns)
        sent = sum(
            shuffle_weight((places >> shift & 255).to(narrow), layout=(16, 16)).long() << shift
            for shift in (0, 8, 16)
        )
        plain = shuffled.float().flatten(1)[:, sent.flatten().argsort()].view(shuffled.shape)
        if quant_type == self.QuantType.No:
            assert scales is None and shuffled.element_size() == 2
            return plain
        high, wide = {"per_Token": (1, columns), "per_128x128": (128, 128)}[quant_type.name]
        fnuz = self._architecture == "gfx942"
        assert shuffled.dtype == (torch.float8_e4m3fnuz if fnuz else torch.float8_e4m3fn)
        assert scales.dtype == torch.float32
        assert scales.shape == (count, rows // high, columns // wide) and scales.is_contiguous()
        return plain * scales.repeat_interleave(high, 1).repeat_interleave(wide, 2)
