"""Trains a classifier of videos on SDM's frozen motion tokens, in PyTorch.

    sdm export --out models/builtin
    python examples/train_classifier.py models/builtin VIDEOS

VIDEOS has a folder of video files for each class, such as VIDEOS/pan/a.mp4 and VIDEOS/zoom/b.mp4.
A quarter of each class is held out, and the accuracy on those videos is printed.

Axes: B videos, S transitions, D width.
"""

import argparse
import sys
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers import AutoModel

SUFFIXES = {".avi", ".gif", ".m4v", ".mkv", ".mov", ".mp4", ".mpg", ".webm"}
HELD_OUT_EVERY = 4


def videos_by_class(root: Path) -> dict[str, list[Path]]:
    """Returns the video files in each of a folder's subfolders, leaving out hidden ones."""
    classes: dict[str, list[Path]] = {}
    for path in sorted(root.glob("[!.]*/[!.]*")):
        if path.suffix.lower() in SUFFIXES:
            classes.setdefault(path.parent.name, []).append(path)
    if len(classes) < 2 or min(map(len, classes.values())) < 2:
        raise ValueError(f"{root}: needs at least two folders, each with at least two videos.")
    return classes


def describe(model: nn.Module, loader: DataLoader) -> tuple[Tensor, Tensor]:
    """Returns each video's mean token and mean absolute token [B, 4 D], and its label [B]."""
    descriptors, labels = [], []
    for batch in loader:
        for motion in model.encode_batch(batch.unpadded()):
            tokens = torch.cat(motion, dim=1).float().cpu()  # [S, 2 D]
            # A video of one frame has no tokens, and is described by zeros.
            descriptors.append(torch.cat([tokens, tokens.abs()], dim=1).mean(dim=0).nan_to_num())
        labels.append(batch.labels)
    return torch.stack(descriptors), torch.cat(labels)


def train(descriptors: Tensor, labels: Tensor, classes: int) -> nn.Linear:
    """Fits a logistic regression with weight decay."""
    # One scale serves all channels, so that those which hold little but noise stay small.
    scale = descriptors.std(dim=0).max().clamp(min=1e-6)
    mean = descriptors.mean(dim=0)
    head = nn.Linear(descriptors.shape[1], classes)
    optimizer = torch.optim.Adam(head.parameters(), lr=0.03, weight_decay=1e-3)
    for _ in range(300):
        optimizer.zero_grad()
        nn.functional.cross_entropy(head((descriptors - mean) / scale), labels).backward()
        optimizer.step()
    with torch.no_grad():  # The layer takes over the scaling, so it applies to raw descriptors.
        head.weight /= scale
        head.bias -= head.weight @ mean
    return head


def main(arguments: list[str] | None = None) -> float:
    """Trains the classifier, and returns its accuracy on the held-out videos."""
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("export", help="a folder that `sdm export` wrote")
    parser.add_argument("videos", type=Path, help="a folder with a subfolder for each class")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--max-frames", type=int, default=16, help="read from each video's start")
    parser.add_argument("--workers", type=int, default=2, help="processes that decode videos")
    args = parser.parse_args(arguments)
    torch.manual_seed(0)

    classes = videos_by_class(args.videos)
    paths, labels, held_out = [], [], []
    for label, videos in enumerate(classes.values()):
        paths += videos
        labels += [label] * len(videos)
        held_out.append(torch.randperm(len(videos)) % HELD_OUT_EVERY == 0)
    test = torch.cat(held_out)

    model = AutoModel.from_pretrained(args.export, trust_remote_code=True, device_map=args.device)
    dataset = model.dataset(paths, labels, max_frames=args.max_frames)
    loader = DataLoader(dataset, batch_size=8, num_workers=args.workers, collate_fn=model.collate)
    descriptors, targets = describe(model, loader)

    head = train(descriptors[~test], targets[~test], len(classes))
    right = head(descriptors[test]).argmax(dim=1) == targets[test]
    print(f"{right.sum()} of {len(right)} held-out videos are right. Classes: {', '.join(classes)}")
    return right.float().mean().item()


if __name__ == "__main__":
    try:
        main()
    except ValueError as error:  # The export reports a user's mistake as one of these.
        sys.exit(f"error: {error}")
