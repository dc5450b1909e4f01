"""Fine-tunes distilgpt2 on a UTF-8 text file. With --compare, beside torch.optim.AdamW.

The learning rate falls in a line to zero. With --checkpoint, a run goes on from that file if it
exists, and keeps it up to date.
"""

import argparse
from pathlib import Path
from statistics import median
from time import perf_counter

import torch
from torch.optim.lr_scheduler import LinearLR
from tqdm import trange
from transformers import AutoModelForCausalLM, AutoTokenizer

from adamite.torch import AdamW


def train(args, tokens, optimizer_type, checkpoint=None, **options):
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    model.to(args.device).train()
    opt = optimizer_type(model.parameters(), lr=args.lr, **options)
    schedule = LinearLR(opt, start_factor=1.0, end_factor=0.0, total_iters=args.steps)
    windows = tokens.unfold(0, min(args.context, len(tokens)), 1)

    parts, losses, seconds = {"model": model, "opt": opt, "schedule": schedule}, [], []
    if checkpoint and checkpoint.exists():
        saved = torch.load(checkpoint, map_location="cpu", weights_only=True)
        if saved["schedule"]["total_iters"] != args.steps:
            raise SystemExit(
                f"{checkpoint} is of a run of {saved['schedule']['total_iters']} steps"
            )
        for name, part in parts.items():
            part.load_state_dict(saved[name])
        losses = saved["losses"]
        print(f"Resumed after step {len(losses)}, at a rate of {opt.param_groups[0]['lr']:.2g}")
        del saved

    last = min(args.steps, args.stop_after or args.steps)
    for step in (bar := trange(len(losses), last, desc=optimizer_type.__module__.split(".")[0])):
        torch.manual_seed(step)  # so that a resumed run has the same batches and dropout
        batch = windows[torch.randint(len(windows), (args.batch,))].to(args.device)
        start = perf_counter()
        loss = model(batch, labels=batch).loss
        loss.backward()
        opt.step()
        opt.zero_grad()
        schedule.step()
        losses.append(loss.item())
        seconds.append(perf_counter() - start)
        bar.set_postfix(loss=f"{losses[-1]:.3f}")
        if checkpoint and (len(losses) % args.save_every == 0 or len(losses) == last):
            partial = checkpoint.with_name(checkpoint.name + ".partial")
            partial.parent.mkdir(parents=True, exist_ok=True)
            torch.save(
                {k: part.state_dict() for k, part in parts.items()} | {"losses": losses}, partial
            )
            partial.replace(checkpoint)
    speed = f", at {median(seconds):.3f} s a step" if seconds else ""
    print(f"Loss {losses[0]:.4f} -> {losses[-1]:.4f}{speed}")
    return model, losses


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--batch", type=int, default=2)
    parser.add_argument("--context", type=int, default=64)
    parser.add_argument("--lr", type=float, default=5e-5)
    parser.add_argument("--state-bits", type=int, choices=(32, 16, 8))
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--compare", action="store_true", help="repeat the run with torch's AdamW")
    parser.add_argument("--save", type=Path, help="a folder for the trained model")
    parser.add_argument("--checkpoint", type=Path, help="a file to resume from, and to save to")
    parser.add_argument("--save-every", type=int, default=100, help="steps between checkpoints")
    parser.add_argument("--stop-after", type=int, help="pause the run after this step")
    args = parser.parse_args()
    if min(args.steps, args.batch, args.context - 1, args.save_every, args.stop_after or 1) < 1:
        parser.error("counts of steps and --batch must be at least 1, and --context at least 2")
    try:
        text = args.text.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        parser.error(f"cannot read {args.text} as UTF-8: {error}")

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    tokens = torch.tensor(tokenizer(text, verbose=False).input_ids)
    if len(tokens) < 2:
        parser.error(f"{args.text} holds too little text to learn from")

    model, ours = train(args, tokens, AdamW, args.checkpoint, state_bits=args.state_bits)
    if args.save:
        model.save_pretrained(args.save)
        tokenizer.save_pretrained(args.save)
    del model
    if args.compare:
        _, theirs = train(args, tokens, torch.optim.AdamW)
        gap = max(abs(a - b) for a, b in zip(ours, theirs, strict=False))
        print(f"Largest difference in loss: {gap:.1e}")


if __name__ == "__main__":
    main()
