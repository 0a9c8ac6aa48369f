"""`python -m benchmarks.false_alarms`: random cases that trigger no known defect must pass."""

import argparse
from collections import Counter
from contextlib import suppress

from gradcheck_harness.process.pool import Pool
from gradcheck_harness.workloads.stack.case import StackCase
from gradcheck_harness.workloads.stack.hunt.draw import random_cases


def known_finding(c: StackCase) -> str | None:
    """Return the finding whose trigger the case has, as docs/findings.md gives it."""
    cached_norm = (
        c.caches and c.recipe in ("delayed", "current") and c.model in ("mlp", "transformer")
    )
    sums_bias_in_torch = c.recipe == "block" or (
        c.model == "ops" and (not c.quantized or c.first_last_bf16)
    )
    triggers = {
        "reuse-drops-requires-grad": c.reuse_buffers and not c.input_grad,
        "reuse-overwrites-keyword": c.reuse_buffers and c.rotary == "per_chunk",
        "reuse-overwrites-wgrad-input": c.reuse_buffers and c.delay_wgrad == "late",
        "delayed-gradient-lost": c.delayed
        and (c.bias or c.grads != "main_grad" or not c.fuse_wgrad),
        "weight-cache-flag-leaks": c.quantized and c.caches and not c.weight_cache,
        "checkpoint-redraws-dropout": c.recompute and c.dropout,
        "checkpoint-frees-cached-weight": c.recompute and cached_norm,
        "checkpoint-drops-ops-fp8": c.recompute and c.quantized and c.model == "ops",
        "backward-under-autocast": c.torch_autocast and c.bias and sums_bias_in_torch,
        "no-warmup-raises": not c.warmups,
        "evaluation-order-raises": c.evaluation == "graphed" and c.schedule != "shared",
        "functions-refused": c.call_form == "functions",
        "grad-aliases-buffer": not c.clone_grads and c.grads in ("set_to_none", "zeroed"),
    }
    return next((name for name, holds in triggers.items() if holds), None)


def main() -> None:
    """Run random cases, print those that do not pass cleanly, and exit with 1 if too few pass."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--cases", type=int, default=5000, help="not counting skipped cases")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    counts = Counter[str]()
    with Pool(options.device) as pool, suppress(KeyboardInterrupt):
        info = pool.prepare([StackCase()])
        print(info.engine_note, flush=True)
        draws = (
            case
            for case in random_cases(options.seed, {})
            if not known_finding(case) and not (info.engine == "cpu" and case.why_gpu())
        )
        for _, result in pool.run([case] for case in draws):
            counts[result.status] += 1
            if result.status not in ("pass", "skipped") or (
                result.status == "pass" and result.reason
            ):
                print(f"{result.status} {result.case}\n  {result.reason}", flush=True)
            if counts.total() - counts["skipped"] >= options.cases:
                break
    print(dict(counts))
    raise SystemExit(counts["pass"] < options.cases)


if __name__ == "__main__":
    main()
