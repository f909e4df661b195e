"""A page of rows and their exact total, in the time of one scan where each takes one."""

from __future__ import annotations

from msgspec.structs import replace

from sunglint.history.query import Query, is_counted
from sunglint.history.reader import History, Page
from sunglint.history.resources import Resource

_FAR = 10_000


def page_and_total(history: History, resource: Resource, question: Query) -> tuple[Page, int]:
    if is_counted(resource, question):
        with history.snapshot():
            total = history.count(resource, question)
            return history.page(resource, question, total), total
    # A far page is sought from the end, which takes the total. It is most often the last one.
    is_far = question.offset >= _FAR
    asked = replace(question, backwards=True, offset=0) if is_far else question
    page, total = history.at_once(
        lambda each: each.page(resource, asked), lambda each: each.count(resource, question)
    )
    if is_far:
        if 0 < (left := total - question.offset) <= len(page.rows):
            return Page(page.rows[:left][::-1], None, page.dropped), total
        return history.page(resource, question, total), total
    # Where a live store changed between the two, the page is right.
    reached = question.offset + len(page.rows)
    if page.next_offset is not None:
        return page, max(total, reached + 1)
    return page, reached if page.rows else min(total, reached)
