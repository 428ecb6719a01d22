"""A small CIFAR classifier in a plain PyTorch loop, on RecordFeed.

    python examples/cifar.py [RECORDS] [--epochs N]

RECORDS has a train and a test split: CIFAR's binary batches, or a folder from `patchsweep pack`. Without it, CIFAR-10
is downloaded.
"""

import argparse

import torch
from torch import nn

import patchsweep as ps

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("records", nargs="?")
parser.add_argument("--epochs", type=int, default=30)
parser.add_argument("--seed", type=int, default=0)
options = parser.parse_args()

train, test = (
    ps.Records.open(options.records, s) if options.records else ps.Records.cifar10(s) for s in ("train", "test")
)
training = ps.RecordFeed(train, 64, options.seed, pad=4, flip=True, cutout=6, normalise=True, channels_last=True)
scoring = ps.RecordFeed(
    test, 500, train=False, normalise=True, channels_last=True
)  # by the training split's statistics


def block(inputs: int, outputs: int, pools: bool) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
    return nn.Sequential(convolution, *[nn.MaxPool2d(2)] * pools, nn.BatchNorm2d(outputs), nn.ReLU())


torch.manual_seed(options.seed)
stages = [block(3, 32, True), block(32, 64, False), block(64, 96, True), block(96, 96, False), block(96, 192, True)]
net = nn.Sequential(*stages, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(192, len(train.classes)))
net.to(training.device, memory_format=torch.channels_last)
optimiser = torch.optim.AdamW(net.parameters(), weight_decay=0.2)
schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 5e-3, options.epochs * len(training))

for epoch in range(1, options.epochs + 1):
    net.train()
    for images, labels in training:
        optimiser.zero_grad()
        nn.functional.cross_entropy(net(images), labels, label_smoothing=0.1).backward()
        optimiser.step()
        schedule.step()
    net.eval()
    with torch.no_grad():
        right = sum((net(images).argmax(1) == labels).sum().item() for images, labels in scoring)
    print(f"epoch {epoch}: test accuracy {right / len(test):.1%}", flush=True)
