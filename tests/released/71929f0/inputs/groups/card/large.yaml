peak: 7
