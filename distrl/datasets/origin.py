"""Which environment a recording's episodes come from."""

from pydantic import BaseModel, ConfigDict, JsonValue

from distrl.envs.recipe import MAIN


class Origin(BaseModel):
    """The environment of a recording. Estimates from the episodes of two environments would be wrong."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    env: str
    env_args: dict[str, JsonValue]
    code_digest: str  # of the environment alone

    def difference(self, other: "Origin") -> str:
        """Completes "This file holds episodes ...". Empty if both are the same environment."""
        names = self.env, other.env
        # A class that has moved from a script to a module can only be recognized by its own name.
        has_moved = self.env.startswith(MAIN) != other.env.startswith(MAIN)
        if len({name.rpartition(":")[2] if has_moved else name for name in names}) > 1:
            return f"of {self.env!r:.200}, not of {other.env!r:.200}"
        if self.env_args != other.env_args:
            return f"with the env_args {self.env_args!s:.200}, not {other.env_args!s:.200}"
        if self.code_digest != other.code_digest and not has_moved:
            return f"of {self.env!r:.200} from before its code was changed"
        return ""
