"""The fault run's table, and the targets that the gateway missed."""

from collections import Counter
from collections.abc import Mapping

from bench.faults.ledger import Fate, fate
from bench.faults.storm import Record, Script
from llama_gateway.tools.load.output import table

_ALLOCATOR_MB = 3  # what the allocator may keep of memory that was freed
_SAGEMAKER_GRACE = 30


def _column(record: Record) -> dict[str, object]:
    fates = Counter(map(fate, record.requests))
    kinds = Counter(fault.kind for fault in record.faults)
    return {
        "Kills, freezes": f"{kinds['kill']}, {kinds['freeze']}",
        "Of those, under a stream": sum(fault.streams > 0 for fault in record.faults),
        "Requests": len(record.requests),
        "Of those, open during a fault": sum(
            any(map(each.met, record.faults)) for each in record.requests
        ),
        **{each.value: fates[each] for each in Fate},
        "Longest wait, s": f"{max(each.seconds for each in record.requests):.1f}",
        "Front's MB, before and after": ", ".join(f"{each:.1f}" for each in record.megabytes),
        "Its descriptors, before and after": ", ".join(map(str, record.descriptors)),
        "Exit after SIGTERM": f"{record.exit_status}, in {record.seconds_to_exit:.1f} s",
        "Engine left running": "yes" if record.engine_outlived else "no",
    }


def markdown(records: Mapping[str, Record]) -> str:
    columns = [_column(record) for record in records.values()]
    return table(["", *records], ([name, *(c[name] for c in columns)] for name in columns[0]))


def misses(record: Record, script: Script) -> list[str]:
    found = _request_misses(record, script)
    if len(record.faults) < script.kills + script.freezes:
        found.append(f"it did not recover from fault {len(record.faults)}")
    if 2 * sum(fault.streams > 0 for fault in record.faults) < len(record.faults):
        found.append("most faults did not fall under a stream")
    if script.overload and Fate.REFUSED not in map(fate, record.requests):
        found.append("nothing was refused, so the load was not shown to be above its capacity")
    if record.megabytes[-1] > record.megabytes[0] + _ALLOCATOR_MB:
        found.append("its memory did not return to the starting level")
    if record.descriptors[-1] > record.descriptors[0]:
        found.append("its descriptors did not return to the starting level")
    if record.exit_status != 0 or record.seconds_to_exit > _SAGEMAKER_GRACE:
        found.append(f"SIGTERM did not end it with status 0 within {_SAGEMAKER_GRACE} s")
    if record.engine_outlived:
        found.append("its engine outlived it")
    return found


def _request_misses(record: Record, script: Script) -> list[str]:
    """Every question can continue, so no fault excuses a failure."""
    allowed = (Fate.RIGHT, Fate.LEFT, *([Fate.REFUSED] if script.overload else []))
    found = []
    for request in record.requests:
        end = fate(request)
        lines = [line for line in record.log if line.get("id") == request.id]
        if end not in allowed:
            found.append(f"{end}: {request}; logged {lines}")
        elif len(lines) != 1:
            found.append(f"{request.id}: {end}, with {len(lines)} log lines")
    return found
