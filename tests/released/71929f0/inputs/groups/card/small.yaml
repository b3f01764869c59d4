peak: 3
