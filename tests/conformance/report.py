"""The text of a run's findings."""

from collections import Counter, defaultdict

from .results import CRASHED, PASSED, REFUSED, STATUSES, WRONG

_MOST_FAULTS = 3


def progress(result):
    counts = Counter(x.status or "excluded" for x in result.outcomes)
    tally = ", ".join(f"{count} {status}" for status, count in counts.items())
    return f"{result.variant} {result.name}: {tally} ({result.seconds:.1f} s)"


def summary(results, list_excluded):
    variants = defaultdict(list)
    for result in results:
        variants[result.variant].append(result)
    sections = [_refusals(results), _faults(results)]
    sections.insert(0, _exclusions(results) if list_excluded else [])
    sections.append([line for item in variants.items() for line in _totals(*item)])
    return "\n\n".join("\n".join(lines) for lines in sections if lines)


def _grouped(title, pairs):
    """Lists, under each cause, the OpInfos that have it and in which variants."""
    groups = defaultdict(lambda: defaultdict(dict))
    for cause, result in pairs:
        groups[cause][result.name][result.variant] = None
    lines = []
    for cause, names in sorted(groups.items(), key=lambda group: (-len(group[1]), group[0])):
        listed = (f"{name} ({' '.join(variants)})" for name, variants in names.items())
        lines += [f"  {cause}", f"    {', '.join(listed)}"]
    return [title, *lines] if lines else []


def _exclusions(results):
    whole = ((x.exclusion, x) for x in results if x.exclusion)
    partly = (
        (outcome.exclusion, result)
        for result in results
        for outcome in result.outcomes
        if outcome.exclusion and not result.exclusion
    )
    return [*_grouped("Not eligible:", whole), *_grouped("Some samples not eligible:", partly)]


def _refusals(results):
    return _grouped("Refused:", ((y.detail, x) for x in results for y in x.having(REFUSED)))


def _faults(results):
    lines = []
    for result in results:
        faults = [*result.having(CRASHED), *result.having(WRONG)]
        if faults:
            lines.append(
                f"  {result.variant} {result.name}: {len(faults)} of {len(result.outcomes)}"
            )
        for fault in faults[:_MOST_FAULTS]:
            lines.append(f"    sample {fault.sample} ({fault.call}) {fault.status}: {fault.detail}")
    return ["Faults:", *lines] if lines else []


def _totals(variant, results):
    eligible = [result for result in results if not result.exclusion]
    statuses = Counter(result.status for result in eligible)
    samples = [x for result in eligible for x in result.outcomes if not x.exclusion]
    grounds = Counter(x.detail for x in samples if x.status == PASSED)
    failed = ", ".join(f"{statuses[x]} {x}" for x in reversed(STATUSES) if x != PASSED)
    return [
        f"{variant}: {statuses[PASSED]} of {len(eligible)} eligible OpInfos passed "
        f"({statuses[PASSED] / max(len(eligible), 1):.1%}), {failed}; "
        f"{len(results) - len(eligible)} not eligible; {sum(x.seconds for x in results):.0f} CPU s",
        f"  {grounds.total()} of their {len(samples)} eligible samples passed"
        + "".join(f", {count} by {ground}" for ground, count in grounds.most_common()),
    ]
