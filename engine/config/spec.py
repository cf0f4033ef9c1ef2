"""How a setting is declared, and how flat `name = value` pairs map onto nested dataclasses.

A setting is a dataclass field made by `setting`. Its name is its flag and its config key, and its
annotation gives its type, its choices and how many values it takes. A field whose type is another
dataclass is a topic, and holds more settings.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, is_dataclass, replace
from functools import cache
from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from ..errors import UserError

AUTO: Any = None  # The default follows from the model or the data, and `resolve` fills it in.
_KINDS = {int: "a whole number", float: "a number", bool: "true or false", str: "some text"}


@dataclass(frozen=True)
class Spec:
    help: str
    default: Any = None
    low: float = 0
    high: float = 2**31
    positive: bool = False
    free: bool = False  # It leaves the maths alone, so it may change when a run resumes.
    source: bool = False  # It names an input, which a resume compares by content and not by name.
    per_phase: bool = False  # It means something else in each phase.
    earlier: Any = None  # Its value in runs that began before it existed, if not the default.
    or_number: bool = False  # It is text, but a whole number may stand for it.
    kept: bool = False  # Its default follows the run's length, so a run that carries on keeps it.
    # These follow from the annotation.
    kind: type = str
    choices: tuple[str, ...] = ()
    count: int | str | None = None  # In the words of argparse's `nargs`.

    @property
    def value_if_not_stored(self) -> Any:
        """The setting's value in a stored run that began before the setting existed."""
        return self.default if self.earlier is None else self.earlier

    def checked(self, value: Any, where: str) -> Any:
        """The value as the settings hold it. `where` names the flag or the key in an error."""
        if self.count is None:
            return self._checked_item(value, where)
        values = value if isinstance(value, list) else [value]
        if not values or self.count not in ("+", len(values)):
            wanted = "one or more" if self.count == "+" else self.count
            raise UserError(f"{where} takes {wanted} values.")
        return tuple(self._checked_item(item, where) for item in values)

    def spelled(self, text: str) -> str:
        """A choice may be written with - or with _."""
        same = (each for each in self.choices if each.replace("_", "-") == text.replace("_", "-"))
        return next(same, text)

    def _checked_item(self, value: Any, where: str) -> Any:
        value = self.spelled(value) if isinstance(value, str) else value
        if type(value) is int and self.or_number:
            value = str(value)
        if type(value) is int and self.kind is float:
            value = float(value)
        if type(value) not in [self.kind] or value == "":
            raise UserError(f"{where} is {value!r}. It must be {_KINDS[self.kind]}.")
        if self.choices and value not in self.choices:
            raise UserError(f"{where} is {value!r}. Choose from {', '.join(self.choices)}.")
        if self.kind in (int, float) and not self._in_range(value):
            low = "above 0" if self.positive else f"at least {self.low}"
            raise UserError(f"{where} is {value}. It must be {low} and at most {self.high:,}.")
        return value

    def _in_range(self, value: float) -> bool:
        return self.low <= value <= self.high and (value > 0 or not self.positive)


def setting(default: Any, help: str, **options: Any) -> Any:
    return field(default=default, metadata={"spec": Spec(help, default, **options)})


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _typed(spec: Spec, annotation: Any) -> Spec:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin in (Union, UnionType):  # `X | None`
        return _typed(spec, arguments[0])
    if origin is tuple:
        count = "+" if arguments[-1] is ... else len(arguments)
        return _typed(replace(spec, count=count), arguments[0])
    return replace(spec, choices=arguments) if origin is Literal else replace(spec, kind=annotation)


@cache
def specs_of(group: Any) -> dict[str, Spec]:
    """Every setting of a dataclass and of its topics."""
    specs, annotations = {}, get_type_hints(group)
    for each in fields(group):
        if each.metadata:
            specs[each.name] = _typed(each.metadata["spec"], annotations[each.name])
        elif is_dataclass(annotations[each.name]):
            specs |= specs_of(annotations[each.name])
    return specs


def _is_topic(group: Any, name: str) -> bool:
    return is_dataclass(getattr(type(group), name, None))


def flat_values(group: Any) -> dict[str, Any]:
    values = {}
    for each in fields(group):
        if each.metadata:
            values[each.name] = getattr(group, each.name)
        elif _is_topic(group, each.name):
            values |= flat_values(getattr(group, each.name))
    return values


def with_values[T](group: T, values: Mapping[str, Any]) -> T:
    """A copy with those of `values` that it or its topics have a field for."""
    changes = {}
    for each in fields(group):  # type: ignore[arg-type]
        if _is_topic(group, each.name):
            changes[each.name] = with_values(getattr(group, each.name), values)
        elif each.name in values:
            changes[each.name] = values[each.name]
    return replace(group, **changes)  # type: ignore[type-var]
