"""What a reader must know before comparing evaluations."""

from typing import Any


def caveats(results: list[dict[str, Any]], about_unknowns: bool = True) -> list[str]:
    def differ(key: str) -> bool:
        return len({result[key] for result in results}) > 1

    notes = []
    if differ("tokenizer_hash"):
        notes.append(
            "The tokenizers differ, so token perplexities are not comparable. "
            "On the same text, compare word perplexity or bits per byte."
        )
    elif differ("split_hash"):
        notes.append("The runs were scored on different text, so their figures are not comparable.")
    if differ("sentence_level"):
        notes.append("Some runs score each line alone, and others see the lines before it.")
    if about_unknowns and any(result["unknown_rate"] for result in results):
        notes.append(
            "Some words are unknown, so neither word perplexity nor bits per byte compares across vocabularies."
        )
    return notes
