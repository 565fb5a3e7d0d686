"""A small transformer that writes text: by steps, with accumulation and mixed precision."""

import math
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

import runmgr


class Transformer(nn.Module):
    def __init__(self, symbols, context, width, layers, heads, dropout):
        super().__init__()
        self.embed = nn.Embedding(symbols, width)
        self.places = nn.Parameter(0.02 * torch.randn(context, width))
        options = {"batch_first": True, "norm_first": True}
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(width, heads, 4 * width, dropout, **options)
            for _ in range(layers)
        )
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, symbols, bias=False)
        self.embed.weight = self.head.weight

    def forward(self, tokens):
        length = tokens.shape[1]
        mask = nn.Transformer.generate_square_subsequent_mask(length, tokens.device)
        x = self.embed(tokens) + self.places[:length]
        for block in self.blocks:
            x = block(x, mask, is_causal=True)
        return self.head(self.norm(x))


def loss_on(model, windows):
    return F.cross_entropy(model(windows[:, :-1]).flatten(0, 1), windows[:, 1:].flatten())


def sample(model, tokens, context, length=200):
    for _ in range(length):
        odds = model(tokens[None, -context:])[0, -1].div(0.8).softmax(0)
        tokens = torch.cat([tokens, odds.multinomial(1)])
    return tokens.tolist()


def main(run: runmgr.Run) -> None:
    hp, device, context = run.hparams, run.device, run.hparams.model.context
    text = Path(hp.text).read_text(encoding="utf-8-sig") if hp.text else "\n".join(topics.values())
    vocab = sorted(set(text))
    codes = {char: code for code, char in enumerate(vocab)}
    tokens = torch.tensor([codes[char] for char in text])
    odds = tokens.bincount() / len(tokens)
    print(f"Unigram entropy: {-(odds * odds.log()).sum():.3f} nats per character")
    cut = len(tokens) * 19 // 20
    train = tokens[:cut].unfold(0, context + 1, 1)
    val = tokens[cut:].unfold(0, context + 1, context)[:256].to(device)
    sampler = DistributedSampler(train, run.world_size, run.rank, seed=hp.seed)
    loader = DataLoader(train, hp.batch_size, sampler=sampler)

    model = Transformer(len(vocab), **hp.model).to(device)
    trained = DistributedDataParallel(model) if run.world_size > 1 else model
    optimizer = torch.optim.AdamW(model.parameters(), lr=hp.lr)
    scheduler = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda n: min((n + 1) / hp.warmup, (1 + math.cos(math.pi * n / hp.steps)) / 2)
    )
    auto = "float32" if device.type == "cpu" else "float16"
    dtype = getattr(torch, auto if hp.precision == "auto" else hp.precision)
    scaler = torch.amp.GradScaler(device.type, enabled=dtype == torch.float16)

    run.restore(model=trained, optimizer=optimizer, scheduler=scheduler, scaler=scaler, vocab=vocab)
    for batches in run.steps(loader, until=hp.steps, accumulate=hp.accumulate):
        total = 0.0
        for windows in batches:
            with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
                loss = loss_on(trained, windows.to(device)) / len(batches)
            scaler.scale(loss).backward()
            total += loss.detach()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        run.log(loss=total, lr=scheduler.get_last_lr()[0])
        scheduler.step()

        if run.step % hp.eval_every == 0 or run.step == hp.steps:
            with torch.no_grad():
                run.save(val_loss=loss_on(model.eval(), val))
                written = "".join(vocab[code] for code in sample(model, val[0, :8], context))
            run.tensorboard.add_text("sample", f"```\n{written}\n```", run.step)
            model.train()
