"""The Backend contract and the engines behind it. Only code here touches an engine's batch state."""
