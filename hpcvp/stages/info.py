def info(path, **k): return str(path)
