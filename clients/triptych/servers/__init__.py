"""What the front and the API share as servers: ports, access, connections and processes."""
