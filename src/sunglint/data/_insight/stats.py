"""Puts an execution's figures into words."""

from __future__ import annotations

from sunglint.core.labels import NODE_ID
from sunglint.data._execution.figures import ExecutionFigures, OperatorFigures

_ENDINGS = {
    "RUNNING": "has run for",
    "FINISHED": "finished in",
    "STOPPED": "was stopped after",
    "FAILED": "failed after",
}


def slowest(figures: ExecutionFigures) -> OperatorFigures | None:
    """The operator whose tasks have taken the most time."""
    busy = (operator for operator in figures.operators if operator.busy_s)
    return max(busy, key=lambda operator: operator.busy_s, default=None)


def title(figures: ExecutionFigures) -> str:
    return f"Dataset {figures.name!r}" if figures.name else "The dataset"


def headline(figures: ExecutionFigures) -> str:
    """How long it took, and where that time went."""
    sentences = [f"{title(figures)} {_ENDINGS[figures.state]} {duration(figures.wall_s)}."]
    if operator := slowest(figures):
        total_s = sum(each.busy_s for each in figures.operators)
        share = f"{operator.busy_s / total_s:.0%} of the tasks' time"
        if len(operator.step_s) > 1:
            step, step_s = max(operator.step_s, key=lambda pair: pair[1])
            share += f"; {step} alone has {step_s / total_s:.0%}"
        sentences.append(f"The slowest operator is {operator.name}, with {share}.")
    if figures.consumer_s > figures.wall_s / 2:
        share = f"{figures.consumer_s / figures.wall_s:.0%}"
        sentences.append(f"Its consumer was busy, and not waiting for it, {share} of the time.")
    return printable(" ".join(sentences))


def describe(figures: ExecutionFigures) -> str:
    lines = [headline(figures)]
    if figures.label_selector:
        lines.append(f"It is bound to {_labels(figures.label_selector)}.")
    for number, operator in enumerate(figures.operators, 1):
        lines += ["", f"Operator {number}: {printable(operator.name)}"]
        lines += [f"  {printable(line)}" for line in _details(operator, figures.node_labels)]
    return "\n".join(lines)


def _details(operator: OperatorFigures, node_labels: dict[str, dict[str, str]]) -> list[str]:
    lines = []
    if not operator.writes:
        blocks = _count(operator.blocks_out, "block")
        lines.append(
            f"Out: {_count(operator.rows_out, 'row')}, {size(operator.bytes_out)}, {blocks}"
        )
    if operator.tasks_done:
        tasks = _count(operator.tasks_done, "task")
        if operator.peak_actors:
            tasks += f" on {_count(operator.peak_actors, 'actor')}"
        lines.append(
            f"{tasks} over {duration(operator.wall_s)}: busy for {duration(operator.busy_s)}, "
            f"CPU {duration(operator.cpu_s)}, the longest {duration(operator.slowest_task_s)}"
        )
    if len(operator.step_s) > 1:
        lines.append("By step: " + ", ".join(f"{n} {duration(s)}" for n, s in operator.step_s))
    if operator.retries:
        lines.append(f"Tried again: {_count(operator.retries, 'task')}")
    if operator.errored_tasks:
        lines.append(f"Dropped after an error: {_count(operator.errored_tasks, 'task')}")
    if operator.held_back_s:
        lines.append(
            f"Held back by its reader for {duration(operator.held_back_s)}, "
            f"with up to {size(operator.peak_held_bytes)} waiting"
        )
    for node, count in sorted(operator.tasks_by_node.items()):
        labels = {key: value for key, value in node_labels.get(node, {}).items() if key != NODE_ID}
        lines.append(
            f"On node {node[:16]}{f' ({_labels(labels)})' if labels else ''}: "
            f"{_count(count, 'task')}"
        )
    return lines


def _labels(labels: dict[str, str]) -> str:
    return ", ".join(f"{key}={value}" for key, value in sorted(labels.items()))


def duration(seconds: float) -> str:
    if seconds < 1:
        return f"{1000 * seconds:.0f} ms"
    return f"{seconds:.1f} s" if seconds < 600 else f"{seconds / 60:,.0f} min"


def size(nbytes: float) -> str:
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if nbytes >= scale:
            return f"{nbytes / scale:,.1f} {unit}"
    return f"{nbytes:.0f} bytes"


def printable(text: str) -> str:
    """Operators are named after users' columns, which must not steer the terminal."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
