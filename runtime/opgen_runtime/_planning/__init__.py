"""From a validated call to a launch: problem, geometry, kernel, parameters. Nothing here touches data."""
