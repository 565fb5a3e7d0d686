"""Sequence to sequence on a Solver: from "1984" to "MCMLXXXIV".

`runmgr launch numerals --test` tries the best checkpoint on numbers that it has never seen.
"""

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

import runmgr

END, LONGEST = ".", 16
DIGITS = ["", "0", "00", "000", "01", "1", "10", "100", "1000", "02"]


def roman(number):
    places = zip(f"{number:04}", ["M", "CDM", "XLC", "IVX"], strict=True)
    return "".join(signs[int(i)] for digit, signs in places for i in DIGITS[int(digit)])


class Translator(nn.Module):
    def __init__(self, sources, targets, width):
        super().__init__()
        self.embed_source = nn.Embedding(sources, width)
        self.embed_target = nn.Embedding(targets, width)
        self.encoder = nn.GRU(width, width, batch_first=True)
        self.decoder = nn.GRU(width, width, batch_first=True)
        self.head = nn.Linear(2 * width, targets)

    def forward(self, source, so_far):
        memory, state = self.encoder(self.embed_source(source))
        queries, _ = self.decoder(self.embed_target(so_far), state)
        attention = (queries @ memory.mT).softmax(-1)
        return self.head(torch.cat([queries, attention @ memory], -1)), attention


class Numerals(runmgr.Solver):
    def load_data(self):
        order = torch.randperm(3999, generator=torch.Generator().manual_seed(0)) + 1
        pairs = [(f"{number:04}", roman(number)) for number in order.tolist()]
        self.train, self.val, self.test = pairs[:3400], pairs[3400:3700], pairs[3700:]
        # A checkpoint's vocabularies replace these, so its weights keep their meaning.
        self.vocab = {
            side: [END, *sorted({char for pair in self.train for char in pair[index]})]
            for index, side in enumerate(["source", "target"])
        }
        self.run.restore(vocab=self.vocab)

    def set_model(self):
        sizes = len(self.vocab["source"]), len(self.vocab["target"])
        self.model = Translator(*sizes, self.hparams.width).to(self.device)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=self.hparams.lr)

    def encode(self, texts, side):
        codes = [[self.vocab[side].index(char) for char in text] for text in texts]
        return torch.tensor(codes, device=self.device)

    def exec(self):
        if self.mode == "test":
            self.log(test=self.evaluate(self.test))
            return
        loader = DataLoader(self.train, self.hparams.batch_size, shuffle=True)
        for _ in self.run.epochs(self.hparams.epochs):
            for numbers, numerals in self.steps(loader):
                target = self.encode(
                    [END + text.ljust(LONGEST, END) for text in numerals], "target"
                )
                logits, _ = self.model(self.encode(numbers, "source"), target[:, :-1])
                loss = F.cross_entropy(logits.mT, target[:, 1:])
                self.log(train={"loss": loss, "grad_norm": self.backward(loss)})
            self.log(val=self.evaluate(self.val))
            self.run.save()

    @torch.no_grad()
    def evaluate(self, pairs):
        source = self.encode([number for number, _ in pairs], "source")
        written = self.encode([END] * len(pairs), "target")
        for _ in range(LONGEST):
            logits, attention = self.model(source, written)
            written = torch.cat([written, logits[:, -1:].argmax(-1)], 1)
        texts = ["".join(self.vocab["target"][code] for code in row) for row in written.tolist()]
        guesses = [text.split(END)[1] for text in texts]
        self.log(attention=attention[0], sample=f"{pairs[0][0]} is {guesses[0]}")
        right = sum(guess == pair[1] for guess, pair in zip(guesses, pairs, strict=True))
        return {"exact": right / len(pairs)}
