"""Several ranks: each steps the shards that it holds, and they share the gradients' norm."""
