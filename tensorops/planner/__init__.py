"""From a request to a program: the path, the layouts of intermediates, fusion, and who runs each step."""
