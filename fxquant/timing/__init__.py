profile = benchmark = None
