"""A distribution that suits the table: members, their residual heads, and a stack."""
