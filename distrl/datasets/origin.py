"""Which environment a recording's episodes come from. Those of two would be judged as if they were of one."""

from pydantic import BaseModel, ConfigDict, JsonValue

from distrl.envs.recipe import MAIN


class Origin(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)

    env: str
    env_args: dict[str, JsonValue]
    code_digest: str  # of the environment alone

    def difference(self, other: "Origin") -> str:
        """As a phrase about this one. Empty if they are the same environment."""
        names = self.env, other.env
        # A class that has moved from a script to a module has only its own name left to show for it.
        has_moved = self.env.startswith(MAIN) != other.env.startswith(MAIN)
        if len({name.rpartition(":")[2] if has_moved else name for name in names}) > 1:
            return f"of {self.env!r:.200}, not of {other.env!r:.200}"
        if self.env_args != other.env_args:
            return f"with the env_args {self.env_args!s:.200}, not {other.env_args!s:.200}"
        if self.code_digest != other.code_digest and not has_moved:
            return f"of {self.env!r:.200} from before its code was changed"
        return ""
