"""Training rows per second on a GPU: gradcast against the same model, optimizer and batches in plain torch.

    python -m benchmarks.gpu [--hidden none 64,64] [--batch-size 1024] [--out results.json]

gradcast's time includes shuffling the rows into batches and copying them from the host. Torch's rows are copied to
the GPU beforehand, and the time of that copy is printed separately. Neither time includes compilation.
"""

import argparse
import json
import statistics
import time
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F

from gradcast.config import Settings
from gradcast.engine import create_model
from gradcast.engine.cpu import optimizers
from gradcast.engine.mlp_layout import MlpParameters
from gradcast.sparse import SparseRows, schedule_epoch

# Shaped like Criteo: 13 bucketed numeric fields, and 26 categorical fields with 3 to 500,000 ids.
FIELD_SIZES = [64] * 13 + [1460, 583, 500_000, 300_000, 305, 24, 12_517, 633, 3, 93_145, 5683, 400_000, 3194]
FIELD_SIZES += [27, 14_992, 350_000, 10, 5652, 2173, 4, 200_000, 18, 15, 100_000, 105, 14_000]
DIM = 16
BETA1, BETA2, EPSILON = map(float, (optimizers.BETA1, optimizers.BETA2, optimizers.EPSILON))
STEPS_PER_GRAPH = 8
HELD_OUT_ROW_COUNT = 1 << 18


def simulate_rows(row_count):
    """Draw ids by Zipf's law within each field, and labels from one linear weight per id."""
    torch.manual_seed(0)
    sizes = torch.tensor(FIELD_SIZES, device="cuda")
    frequency_ranks = ((sizes + 1) ** torch.rand(row_count, len(sizes), device="cuda")).long().clamp(max=sizes)
    ids = frequency_ranks + sizes.cumsum(0) - sizes
    logits = 0.25 * torch.randn(1 + sum(FIELD_SIZES), device="cuda")[ids].sum(1)
    labels = torch.bernoulli(torch.sigmoid(logits - logits.mean() - 1))
    return SparseRows(ids.cpu().numpy().astype(np.uint32), labels.cpu().numpy(), np.ones(row_count, np.float32))


def compute_logits(table_rows, bias, tower, tower_dtype):
    embeddings, linear_weights = table_rows[..., :DIM], table_rows[..., DIM]
    logits = bias + linear_weights.sum(1) + 0.5 * (embeddings.sum(1).square() - embeddings.square().sum(1)).sum(1)
    activations, tower = embeddings.flatten(1).to(tower_dtype), [weights.to(tower_dtype) for weights in tower]
    for index in range(0, len(tower), 2):
        activations = torch.addmm(tower[index + 1], activations.relu() if index else activations, tower[index])
    return logits + activations[:, 0] if tower else logits


def compute_loss(table_rows, bias, tower, tower_dtype, labels):
    logits = compute_logits(table_rows, bias, tower, tower_dtype)
    return F.binary_cross_entropy_with_logits(logits, labels, reduction="sum")


class TorchBaseline:
    """The model in torch, with gradcast's initial weights. A table row holds an id's embedding and linear weight."""

    def __init__(self, initial_model, tower_dtype):
        embeddings, linear_weights, flat_tower = initial_model.get_parameters()
        layout = MlpParameters(initial_model.settings.hidden, DIM, len(FIELD_SIZES))
        layers = layout.get_layer_views(flat_tower) if len(flat_tower) else []
        self.rates, self.tower_dtype = initial_model.rates, tower_dtype
        self.tower = [torch.tensor(x, device="cuda") for w, b in layers for x in (w.reshape(-1, len(b)), b)]
        self.table = torch.tensor(np.column_stack([embeddings, linear_weights]), device="cuda")
        self.bias = torch.zeros(1, device="cuda")
        self.table_grad = torch.zeros_like(self.table)
        self.table_accumulator = torch.ones_like(self.table)  # Adagrad's sum of squared gradients
        self.bias_accumulator = torch.ones_like(self.bias)
        self.moments = [[torch.zeros_like(weights) for weights in self.tower] for _ in range(2)]
        self.step_count = torch.zeros((), device="cuda")

    def accumulate_gradients(self, ids, labels):
        """Add to `table_grad`, and update the bias and the tower."""
        compute_grads = torch.func.grad(compute_loss, (0, 1, 2))
        row_grads, bias_grad, grads = compute_grads(self.table[ids], self.bias, self.tower, self.tower_dtype, labels)
        self.table_grad.index_add_(0, ids.flatten(), row_grads.flatten(0, 1))
        self.bias_accumulator.add_(bias_grad.square())
        self.bias.sub_(self.rates.bias * bias_grad * self.bias_accumulator.rsqrt())
        if self.tower:
            self.update_tower(grads)

    def update_tower(self, grads):
        """Adam in foreach operators, which `torch.compile` fuses into one kernel."""
        means, squares = self.moments
        self.step_count.add_(1)
        torch._foreach_lerp_(means, grads, 1 - BETA1)
        torch._foreach_lerp_(squares, torch._foreach_mul(grads, grads), 1 - BETA2)
        rate = self.rates.tower * (1 - BETA2**self.step_count).sqrt() / (1 - BETA1**self.step_count)
        directions = torch._foreach_div(means, torch._foreach_add(torch._foreach_sqrt(squares), EPSILON))
        torch._foreach_sub_(self.tower, torch._foreach_mul(directions, rate))


def build_sparse_gradient_step(model, compile_function):
    """The usual torch implementation: a sparse embedding and `torch.optim`."""
    leaves = [tensor.requires_grad_() for tensor in (model.table, model.bias, *model.tower)]
    groups = [{"params": leaves[:1], "lr": model.rates.factors}, {"params": leaves[1:2], "lr": model.rates.bias}]
    torch_optimizers = [torch.optim.Adagrad(groups, initial_accumulator_value=1)]
    torch_optimizers += [torch.optim.Adam(model.tower, model.rates.tower, fused=True)] if model.tower else []

    def train_step(ids, labels):
        table_rows = F.embedding(ids, model.table, sparse=True)
        compute_loss(table_rows, model.bias, model.tower, model.tower_dtype, labels).backward()
        for optimizer in torch_optimizers:
            optimizer.step()
            optimizer.zero_grad()

    return train_step


def build_indexed_update_step(model, compile_function):
    """Manual Adagrad on the batch's ids only. It neither sorts nor synchronizes, so a CUDA graph can capture it."""
    accumulate_gradients = compile_function(model.accumulate_gradients)

    @compile_function
    def compute_updated_rows(ids):
        grad = model.table_grad[ids]
        accumulator = model.table_accumulator[ids] + grad.square()
        return model.table[ids] - model.rates.factors * grad * accumulator.rsqrt(), accumulator

    @compile_function
    def write_rows(ids, values, accumulator):  # a repeated id is written several times, with the same value
        model.table[ids] = values
        model.table_accumulator[ids] = accumulator
        model.table_grad[ids] = torch.zeros_like(values)

    def train_step(ids, labels):
        accumulate_gradients(ids, labels)
        write_rows(ids, *compute_updated_rows(ids))

    return train_step


def build_dense_update_step(model, compile_function):
    """Adagrad on the whole table in one fused kernel, which can be faster for large batches."""
    accumulate_gradients = compile_function(model.accumulate_gradients)

    @compile_function
    def update_table():
        model.table_accumulator.add_(model.table_grad.square())
        model.table.sub_(model.rates.factors * model.table_grad * model.table_accumulator.rsqrt())
        model.table_grad.zero_()

    def train_step(ids, labels):
        accumulate_gradients(ids, labels)
        update_table()

    return train_step


def skip_compilation(function):
    return function


BASELINES = {  # the step's builder, its compiler, whether it is replayed from a CUDA graph, and the tower's dtype
    "torch.optim, sparse": (build_sparse_gradient_step, skip_compilation, False, torch.float32),
    "indexed, compile, graph": (build_indexed_update_step, torch.compile(dynamic=False), True, torch.float32),
    "dense, compile, graph": (build_dense_update_step, torch.compile(dynamic=False), True, torch.float32),
}
BASELINES |= {f"{name}, bf16": (*options[:3], torch.bfloat16) for name, options in BASELINES.items() if options[2]}


def measure_gpu_seconds(function):
    torch.cuda.synchronize()
    start = time.perf_counter()
    function()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def compute_mean_logloss(logits, rows):
    return float(np.mean(np.logaddexp(0, logits.astype(np.float64)) - rows.labels * logits))


def run_gradcast(initial_model, batches, held_out, repeats):
    model = initial_model.copy()
    model.train(batches)
    loss = compute_mean_logloss(model.compute_logits(held_out), held_out)
    return [measure_gpu_seconds(lambda: model.train(batches)) for _ in range(repeats)], loss


def run_baseline(initial_model, batches, held_out, repeats, baseline):
    build_step, compile_function, use_graph, tower_dtype = baseline
    torch.compiler.reset()
    model = TorchBaseline(initial_model, tower_dtype)
    ids, labels, order = copy_to_gpu(batches)
    order = order.view(-1, batches.max_batch_size)
    cursor = torch.zeros(1, dtype=torch.long, device="cuda")
    train_step = build_step(model, compile_function)

    @compile_function
    def get_next_batch():
        row_indices = order[cursor % len(order)][0]
        cursor.add_(1)
        return ids[row_indices], labels[row_indices]

    def launch_steps():
        for _ in range(STEPS_PER_GRAPH):
            train_step(*get_next_batch())

    launch_steps()
    run_group = launch_steps
    if use_graph:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            launch_steps()
        run_group = graph.replay

    def run_groups(count):
        for _ in range(count):
            run_group()

    group_count = batches.step_count // STEPS_PER_GRAPH
    run_groups(group_count - 1)
    with torch.no_grad():
        table_rows = model.table[torch.tensor(held_out.feature_ids.view(np.int32))]
        logits = compute_logits(table_rows, model.bias, model.tower, torch.float32)
    timed_count = group_count if use_graph else min(group_count, 32)  # without a graph, an epoch takes many seconds
    times = [measure_gpu_seconds(lambda: run_groups(timed_count)) * group_count / timed_count for _ in range(repeats)]
    return times, compute_mean_logloss(logits.cpu().numpy(), held_out)


def copy_to_gpu(batches):
    arrays = batches.rows.feature_ids.view(np.int32), batches.rows.labels, batches.order.view(np.int32)
    return [torch.from_numpy(array).cuda() for array in arrays]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--batch-size", nargs="+", type=int, default=[1024, 16_384], help="powers of 2")
    parser.add_argument("--hidden", nargs="+", default=["none", "64,64", "400,400,400"], help="none is the FM")
    parser.add_argument("--rows", type=int, default=1 << 23, help="a power of 2")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--out", type=Path)
    options = parser.parse_args()
    torch.set_float32_matmul_precision("high")  # TF32
    log = simulate_rows(options.rows + HELD_OUT_ROW_COUNT)
    rows = log.take(np.arange(options.rows))
    held_out = log.take(np.arange(options.rows, len(log)))
    ids = np.arange(1, 1 + sum(FIELD_SIZES), dtype=np.uint32)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, {len(rows):,} rows, {len(ids):,} ids")
    results = []
    for hidden in options.hidden:
        model_options = {"model": "fm"} if hidden == "none" else {"model": "deepfm", "hidden": hidden}
        model_name = " ".join(model_options.values())
        model = create_model(Settings(**model_options, dim=DIM, lr=0.03, device="cuda"))
        model.admit_ids([str(field) for field in range(len(FIELD_SIZES))], 1 + len(ids), ids, ids.astype(np.uint64))
        for batch_size in options.batch_size:
            batches = schedule_epoch([rows], [1], batch_size, np.uint64(0))
            upload_seconds = min(measure_gpu_seconds(lambda batches=batches: copy_to_gpu(batches)) for _ in range(2))
            print(f"\n{model_name}, batch {batch_size} (torch's upload, not counted: {upload_seconds:.3f} s)")
            for name in ("gradcast", *BASELINES):
                if hidden == "none" and name.endswith("bf16"):
                    continue
                task = model, batches, held_out, options.repeats
                times, loss = run_baseline(*task, BASELINES[name]) if name in BASELINES else run_gradcast(*task)
                low, median, high = (len(rows) / 1e6 / statistic(times) for statistic in (max, statistics.median, min))
                print(f"  {name:32}{median:7.1f}M rows/s ({low:.1f} to {high:.1f})  logloss {loss:.5f}", flush=True)
                results.append(
                    {"model": model_name, "batch": batch_size, "version": name, "seconds": times, "logloss": loss}
                )
    if options.out:
        options.out.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
