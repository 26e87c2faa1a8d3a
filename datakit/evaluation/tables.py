"""Scores as text for the terminal."""

from datakit.evaluation.scores import Comparison, Difference, Differences, Scores
from datakit.wording import aligned, one_line

_MOST_GROUPS = 10  # The JSON has them all.


def score_tables(scores: Scores) -> str:
    tables = [_model_table("model", scores)]
    if scores.against:
        tables.append(_model_table("base", scores.against.base))
        tables.append(_comparison_table(scores.against))
    return "\n\n".join(tables)


def _model_table(label: str, scores: Scores) -> str:
    about = [
        (label, f"{scores.model} on {scores.device}"),
        ("format", f"{scores.format}; {scores.seq_len:,} tokens, of which {scores.max_new_tokens:,} for the answer"),
        ("documents", f"{scores.documents['masked']:,} masked, of {scores.documents['read']:,} read"),
    ]
    lines = [aligned(about), "", "task        masks  exact match  edit similarity    loss  stopped"]
    for name, task in scores.tasks.items():
        lines.append(
            f"{name:<10}{task.masks:>7,}{task.exact_match:>13.1%}{task.edit_similarity:>17.1%}"
            f"{task.loss:>8.3f}{task.stopped:>9.1%}"
        )
    return "\n".join(lines)


def _comparison_table(comparison: Comparison) -> str:
    rows = dict(comparison.tasks)
    for groups in (comparison.languages, comparison.repositories):
        if len(groups) > 1:
            largest = sorted(groups, key=lambda group: -sum(each.masks for each in groups[group].values()))
            for group in largest[:_MOST_GROUPS]:
                rows |= {one_line(f"{task} in {group}"): each for task, each in groups[group].items()}
    heading = ("task", f"{'masks':>6}  {'exact match':<24}edit similarity")
    table = aligned([heading, *((name, _row(each)) for name, each in rows.items())])
    return f"The model minus the base, in points, with 95% intervals:\n\n{table}"


def _row(differences: Differences) -> str:
    return f"{differences.masks:>6,}  {in_points(differences.exact_match):<24}{in_points(differences.edit_similarity)}"


def in_points(difference: Difference) -> str:
    if difference.low is None or difference.high is None:
        return f"{100 * difference.difference:+.1f} (too few files)"
    return f"{100 * difference.difference:+.1f} ({100 * difference.low:+.1f} to {100 * difference.high:+.1f})"
