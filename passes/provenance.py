"""Which nodes of the model a binding comes from. The names travel in its variable's span."""

from collections.abc import Sequence

from tvm import ir, relax


def span_of(sources: Sequence[str]) -> ir.Span:
    spans = [ir.Span(ir.SourceName(source), 0, 0, 0, 0) for source in dict.fromkeys(sources)]
    return ir.SequentialSpan(spans)


def names_in(span: ir.Span | None) -> tuple[str, ...]:
    spans = span.spans if isinstance(span, ir.SequentialSpan) else [span] if span else []
    return tuple(str(each.source_name.name) for each in spans if each.source_name)


def sources_of(bindings: Sequence[relax.Binding]) -> list[tuple[str, ...]]:
    """A binding without a span is a step towards the next one that has one."""
    sources: list[tuple[str, ...]] = [()]
    for binding in reversed(bindings):
        sources.append(sources[-1] if binding.var.span is None else names_in(binding.var.span))
    return sources[:0:-1]
