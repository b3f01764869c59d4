mode: nsys
