"""Reading, running, inspecting and verifying bundles. docs/formats.md describes the file."""
