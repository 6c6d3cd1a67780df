// Hands the provider's answer to the console, and leaves it out of the browser's history.

location.replace(`../../#/sign-on${location.search}`);
