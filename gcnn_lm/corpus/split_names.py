"""Decides from their names whether a folder's files are splits or documents."""

import re
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from gcnn_lm.errors import UserError

SPLITS = ("train", "valid", "test")
SPLIT_NAMES = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["valid", "validation", "val", "dev"], "valid"),
    **dict.fromkeys(["test", "testing"], "test"),
}
SPLIT_WORD = re.compile(rf"(?<![^\W\d_])({'|'.join(SPLIT_NAMES)})(?![^\W\d_])")
RUNNING_NUMBER = re.compile(r"[-_.]?(?:(\d+)(?P<total>-of-\d+)(?:-[0-9a-f]+)?|(?<![v\d])(\d+)(?![^\W_]))")
EXTENSION = re.compile(r"(\.[a-z]+)?(\.(gz|bz|xz|zst))?")  # the 2 of .bz2 is gone with the running numbers


class SplitWord(NamedTuple):
    """A path, cut at the outermost split word in it: train/a-test-of-will.txt is training text."""

    word: str
    folders: tuple[str, ...]
    before: str
    after: str  # to the end of that file's or folder's name, without running numbers
    numbers: tuple[str, ...]
    total: str  # the "-of-4" of a shard

    @property
    def split(self) -> str:
        return SPLIT_NAMES[self.word]

    @property
    def surroundings(self) -> tuple[str, ...]:
        return *self.folders, self.before, self.after

    @property
    def is_bare(self) -> bool:
        """Like valid.txt or train/. In a tree of documentation, guide/test.md and training.md are pages."""
        return not (self.folders or self.before or self.word.endswith("ing")) and bool(EXTENSION.fullmatch(self.after))

    @property
    def is_title(self) -> bool:
        """It has a space, or its split word stands among other words."""
        in_the_middle = self.before[-1:] not in ("", ".") and self.after[:1] not in ("", ".")
        return in_the_middle or " " in self.before + self.after


def sort_into_splits(sizes: dict[Path, int], root: Path, named: set[str], strict: bool) -> dict[str, list[Path]]:
    """`sizes` has the files below `root`. A file that the result lacks is left out. `named` splits were given."""
    words = {path: word for path in sizes if (word := _split_word(path.relative_to(root).parts))}
    found = _split_folder(words, sizes, root, strict and "train" not in named)
    found = found or {path: word for path, word in words.items() if word.is_bare}
    splits: dict[str, list[Path]] = defaultdict(list)
    for path, word in found.items():
        splits[word.split].append(path)
    for split in splits.keys() - named:
        _require_one_version(split, {found[path]: path for path in splits[split]}, strict)
    if "train" not in splits:
        splits["train"] = [path for path in sizes if path not in found]
    return splits


def _split_word(parts: tuple[str, ...]) -> SplitWord | None:
    for depth, part in enumerate(map(str.lower, parts)):
        matches = list(SPLIT_WORD.finditer(part))
        if len({SPLIT_NAMES[match[0]] for match in matches}) == 1:
            before, after = part[: matches[0].start()], part[matches[0].end() :]
            running = list(RUNNING_NUMBER.finditer(after))
            numbers, total = tuple(n[1] or n[3] for n in running), "".join(n["total"] or "" for n in running)
            return SplitWord(matches[0][0], parts[:depth], before, RUNNING_NUMBER.sub("", after), numbers, total)
    return None


def _split_folder(
    words: dict[Path, SplitWord], sizes: dict[Path, int], root: Path, strict: bool
) -> dict[Path, SplitWord]:
    """The files that name their splits, if this plainly is a folder of splits."""
    families: dict[tuple[str, ...], set[str]] = defaultdict(set)
    for word in words.values():
        families[word.surroundings].add(word.split)
    partnered = {path: word for path, word in words.items() if len(families[word.surroundings]) > 1}
    plain = {path: word for path, word in words.items() if not word.is_title}
    found = {path: word for path, word in words.items() if path in plain or path in partnered}
    train = [path for path, word in found.items() if word.split == "train"]
    if not train or len(found) == len(sizes) or any(found[path].is_bare for path in train):
        return found if train else {}
    holds_most = 2 * sum(sizes[path] for path in found) > sum(sizes.values())
    if any(path in partnered and (holds_most or not found[path].is_title) for path in train):
        return found
    if holds_most and strict and len(found) > 1:
        raise UserError(
            f"{train[0]} may be a training split or one document among others. "
            f"Pass --data.train with that file, or with {root} to train on all of them."
        )
    return found if holds_most and not strict else {}


def _require_one_version(split: str, files: dict[SplitWord, Path], strict: bool) -> None:
    """Shards differ only in a running number: one that counts up by one, is padded with zeros or has a total."""
    (first, first_path), *others = sorted(files.items(), key=lambda item: [int(n) for n in item[0].numbers])
    previous = first
    is_padded = any(number.startswith("0") and len(number) > 1 for word in files for number in word.numbers)
    for word, path in others:
        steps = [int(new) - int(old) for old, new in zip(previous.numbers, word.numbers, strict=False)]
        runs_on = is_padded or word.total or 1 in steps or not strict
        if not runs_on or (word.surroundings, word.total) != (first.surroundings, first.total):
            raise UserError(
                f"{first_path} and {path} are two versions of the {split} split. Choose with --data.{split}."
            )
        previous = word
