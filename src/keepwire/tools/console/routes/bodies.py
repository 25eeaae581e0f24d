"""Request bodies."""

from typing import TYPE_CHECKING, Annotated, Any, cast

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, SkipValidation, create_model

from keepwire.settings.section import Section
from keepwire.settings.tenancy import Account, App, Plan
from keepwire.tenants.mending import quantity


def _as_days(value: object) -> object:
    return quantity(value).removesuffix("d").strip() if isinstance(value, str) else value


Days = Annotated[int, BeforeValidator(_as_days)]


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid")


class Changes(BaseModel):
    """Documents settings without checking them: the registry does that, with better messages."""

    model_config = ConfigDict(extra="allow")

    def given(self) -> dict[str, Any]:
        return {name: value for name, value in self if name in self.model_fields_set}


def _changes_to(model: type[Section]) -> type[Changes]:
    fields: dict[str, Any] = {
        name: (Annotated[cast(Any, field.type) | None, SkipValidation], None)
        for name, field in model.model_fields.items()
    }
    meaning = "Values as in the settings file. Null puts a setting back to its default."
    return create_model(f"{model.__name__}Changes", __base__=Changes, __doc__=meaning, **fields)


if TYPE_CHECKING:
    AppChanges = Changes
    AccountChanges = Changes
    PlanChanges = Changes
else:
    AppChanges, AccountChanges, PlanChanges = map(_changes_to, (App, Account, Plan))


class NewAccount(AccountChanges):
    password: str | None = Field(None, description="If it is refused, no account is made.")
