"""Recording a run's episodes, and judging its policy from logged ones."""
