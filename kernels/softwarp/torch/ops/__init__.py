"""Each module defines one operation's public function, operators, fake functions and autograd formula."""
