"""Fine-tunes distilgpt2 on a UTF-8 text file. With --compare, beside torch.optim.AdamW."""

import argparse
from pathlib import Path
from statistics import median
from time import perf_counter

import torch
from tqdm import trange
from transformers import AutoModelForCausalLM, AutoTokenizer

from adamite.torch import AdamW


def train(args, tokens, optimizer_type, **options):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    model.to(args.device).train()
    opt = optimizer_type(model.parameters(), lr=args.lr, **options)
    windows = tokens.unfold(0, min(args.context, len(tokens)), 1)

    losses, seconds = [], []
    for _ in (bar := trange(args.steps, desc=optimizer_type.__module__.split(".")[0])):
        batch = windows[torch.randint(len(windows), (args.batch,))].to(args.device)
        start = perf_counter()
        loss = model(batch, labels=batch).loss
        loss.backward()
        opt.step()
        opt.zero_grad()
        losses.append(loss.item())
        seconds.append(perf_counter() - start)
        bar.set_postfix(loss=f"{losses[-1]:.3f}")
    print(f"Loss {losses[0]:.4f} -> {losses[-1]:.4f}, at {median(seconds):.3f} s a step")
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
    args = parser.parse_args()
    if min(args.steps, args.batch, args.context - 1) < 1:
        parser.error("--steps and --batch must be at least 1, and --context at least 2")
    try:
        text = args.text.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        parser.error(f"cannot read {args.text} as UTF-8: {error}")

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    tokens = torch.tensor(tokenizer(text, verbose=False).input_ids)
    if len(tokens) < 2:
        parser.error(f"{args.text} holds too little text to learn from")

    model, ours = train(args, tokens, AdamW, state_bits=args.state_bits)
    if args.save:
        model.save_pretrained(args.save)
        tokenizer.save_pretrained(args.save)
    del model
    if args.compare:
        _, theirs = train(args, tokens, torch.optim.AdamW)
        gap = max(abs(a - b) for a, b in zip(ours, theirs, strict=True))
        print(f"Largest difference in loss: {gap:.1e}")


if __name__ == "__main__":
    main()
