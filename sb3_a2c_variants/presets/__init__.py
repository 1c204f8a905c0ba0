"""Named settings, kept as YAML beside this file, and the environments and arguments that settings describe."""

from sb3_a2c_variants.presets.loading import load_preset, preset_names

__all__ = ["load_preset", "preset_names"]
